"""Gemma 2: norms on both sides of a block, scaled embeddings, softcaps, and a window in every other layer."""

from dataclasses import replace

from torch import Tensor

from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext
from model_executor.models.hf_config import HFConfig
from model_executor.models.llama import Llama, LlamaLayer, decoder_spec, rms_norm
from model_executor.models.spec import LayerSpec, ModelSpec

# Multimodal checkpoints leave out every key that has its default value, even the sizes.
_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class GemmaLayer(LlamaLayer):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> None:
        super().__init__(spec, layer, context)
        self.pre_feedforward_layernorm = rms_norm(spec, context)
        self.post_feedforward_layernorm = rms_norm(spec, context)

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), batch, cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma2(Llama):
    layer_class = GemmaLayer

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids) * self.spec.hidden_size**0.5

    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
        return gemma_spec(config, full_attention_every=2)


def gemma_spec(config: HFConfig, full_attention_every: int) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse("use_bidirectional_attention", "bidirectional attention")
    slides = [(index + 1) % full_attention_every > 0 for index in range(config.size("num_hidden_layers"))]
    # Gemma ignores hidden_act, which some of its checkpoints set wrongly.
    return replace(
        decoder_spec(config.with_values(hidden_act=None), config.windows(slides)),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm_offset=1.0,
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_softcap=config.number("attn_logit_softcapping", 0, zero=True),
        logit_softcap=config.number("final_logit_softcapping", 0, zero=True),
    )
