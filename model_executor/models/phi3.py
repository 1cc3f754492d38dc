"""Phi-3: Llama whose checkpoint already merges its projections, and which may rotate only part of a head."""

from dataclasses import replace

from model_executor.models.hf_config import HFConfig, UnsupportedError
from model_executor.models.llama import Llama, decoder_spec
from model_executor.models.rope_config import rope_settings
from model_executor.models.spec import ModelSpec


class Phi3(Llama):
    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
        # Early Phi-3 files call longrope "su" or "yarn".
        if (rope_type := rope_settings(config).get("rope_type")) != "default":
            raise UnsupportedError(f"the RoPE type {rope_type!r} is not supported by the built-in Phi-3")
        windows = [config.window()] * config.size("num_hidden_layers")
        spec = decoder_spec(config, windows, partial_rope=True)
        return replace(spec, stored_merged=True, qkv_bias=False, output_bias=False)
