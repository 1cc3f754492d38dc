"""Mistral: Llama with a sliding window."""

from model_executor.models.hf_config import HFConfig
from model_executor.models.llama import Llama, decoder_spec
from model_executor.models.spec import ModelSpec


class Mistral(Llama):
    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config = config.with_defaults(
            num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
        )
        windows = config.windows([config.window() > 0] * config.size("num_hidden_layers"))
        return decoder_spec(config, windows)
