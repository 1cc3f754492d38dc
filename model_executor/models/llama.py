"""Llama, over the flat tokens of a step."""

from dataclasses import replace

from torch import Tensor, nn

from model_executor.config import ShardConfig
from model_executor.layers.attention import Heads, SelfAttention
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext
from model_executor.layers.embedding import embedding_and_head
from model_executor.layers.experts import Experts, MixtureOfExperts
from model_executor.layers.mlp import GatedMLP
from model_executor.layers.norm import RMSNorm
from model_executor.models.base import CausalLM, only
from model_executor.models.hf_config import HFConfig
from model_executor.models.rope_config import context_length, read_rope
from model_executor.models.spec import LayerSpec, ModelSpec


class LlamaLayer(nn.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(spec, context)
        self.self_attn = self_attention(spec, layer, context)
        self.post_attention_layernorm = rms_norm(spec, context)
        self.mlp = feed_forward(spec, layer, context)

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(CausalLM):
    layer_class = LlamaLayer

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__(spec, context)
        self.embed_tokens, self.lm_head = embedding_and_head(
            spec.vocab_size, spec.hidden_size, context, tied=spec.tie_embeddings
        )
        self.layers = nn.ModuleList(self.layer_class(spec, layer, context) for layer in spec.layers)
        self.norm = rms_norm(spec, context)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def forward(self, batch: Batch, caches: list[LayerCache], received: Tensor | None = None) -> Tensor:
        x = self.embed(batch.token_ids) if received is None else received
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, batch, cache)
        return self.norm(x)

    def keep_stage(self, shard: ShardConfig) -> None:
        self.layers = only(self.layers, shard.layers)
        self._keep_tables(shard, "embed_tokens", "norm")

    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config = config.with_defaults(max_position_embeddings=2048)
        spec = decoder_spec(config, windows=[0] * config.size("num_hidden_layers"))
        return replace(spec, mlp_bias=config.flag("mlp_bias"))


def rms_norm(spec: ModelSpec, context: BuildContext, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or spec.hidden_size, spec.norm_eps, context, spec.norm_offset)


def self_attention(spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> SelfAttention:
    assert layer.rope is not None
    scoring = (spec.attention_scale, layer.window, spec.attention_softcap)
    return SelfAttention(
        spec.hidden_size,
        Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim, *scoring),
        layer.rope,
        context,
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        stored_merged=spec.stored_merged,
        head_norm=(lambda: rms_norm(spec, context, spec.head_dim)) if spec.qk_norm else None,
    )


def feed_forward(spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> nn.Module:
    hidden, inner, activation = spec.hidden_size, spec.intermediate_size, spec.activation
    if (moe := layer.experts) is None:
        return GatedMLP(
            hidden, inner, activation, context, bias=spec.mlp_bias, stored_merged=spec.stored_merged
        )
    experts = Experts(moe.count, hidden, moe.intermediate_size, moe.top_k, moe.renormalize, activation)
    return MixtureOfExperts(experts, context)


def decoder_spec(config: HFConfig, windows: list[int], *, partial_rope: bool = False) -> ModelSpec:
    """Reads the keys that Llama's relatives share with it. `windows` has each layer's, or 0."""
    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden_size // num_heads)
    rope = read_rope(config, head_dim, may_be_partial=partial_rope)
    return ModelSpec(
        architecture=config.architecture,
        checkpoint_dtype=config.dtype(),
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=config.size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        max_position_embeddings=context_length(config, rope),
        layers=tuple(LayerSpec(rope, window) for window in windows),
        norm_eps=config.number("rms_norm_eps", 1e-6, zero=True),
        activation=config.activation("hidden_act", "silu"),
        tie_embeddings=config.flag("tie_word_embeddings"),
        attention_scale=head_dim**-0.5,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )
