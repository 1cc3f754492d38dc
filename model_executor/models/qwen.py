"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalises each head instead."""

from dataclasses import replace

from model_executor.models.hf_config import HFConfig
from model_executor.models.llama import Llama, decoder_spec
from model_executor.models.spec import ModelSpec


class Qwen2(Llama):
    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        return replace(_qwen_spec(config), qkv_bias=True, output_bias=False)


class Qwen3(Llama):
    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        return replace(_qwen_spec(config.with_defaults(head_dim=128)), qk_norm=True)


def _qwen_spec(config: HFConfig) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    config.refuse("dual_chunk_attention_config", "dual chunk attention")
    if not config.flag("use_sliding_window"):
        config = config.with_values(sliding_window=None)
    # Despite its name, this counts the layers that come before the first one with a window.
    first = config.size("max_window_layers", 28, least=0)
    slides = [config.window() > 0 and index >= first for index in range(config.size("num_hidden_layers"))]
    return decoder_spec(config, config.windows(slides))
