"""GPT-2: learned positions, LayerNorm, and an MLP without a gate."""

from torch import Tensor, nn

from compilation.ops.reference import activate
from model_executor.checkpoint import CheckpointError
from model_executor.config import ShardConfig
from model_executor.layers.attention import Heads, PagedAttention
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext
from model_executor.layers.embedding import Embedding, embedding_and_head
from model_executor.layers.linear import TransposedLinear
from model_executor.layers.norm import LayerNorm
from model_executor.models.base import CausalLM, only
from model_executor.models.hf_config import HFConfig
from model_executor.models.spec import LayerSpec, ModelSpec


class GPT2Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> None:
        super().__init__()
        hidden, self.all_reduce = spec.hidden_size, context.all_reduce
        self.num_heads, self.head_dim = len(context.shard.span(spec.num_heads)), spec.head_dim
        heads = Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.attention_scale, layer.window)
        rows = heads.rows(context.shard)
        self.c_attn = TransposedLinear(hidden, 3 * hidden, context, bias=True, rows=rows, balanced_parts=3)
        self.attention = PagedAttention(heads, context)
        self.c_proj = TransposedLinear(hidden, hidden, context, bias=True, columns=rows[0])

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        query, key, value = self.c_attn(x).unflatten(1, (-1, self.head_dim)).split(self.num_heads, dim=1)
        return self.all_reduce(self.c_proj(self.attention(query, key, value, batch, cache)))


class GPT2MLP(nn.Module):
    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__()
        self.activation, self.all_reduce = spec.activation, context.all_reduce
        hidden, inner = spec.hidden_size, spec.intermediate_size
        self.c_fc = TransposedLinear(hidden, inner, context, bias=True, rows=[context.shard.span(inner)])
        self.c_proj = TransposedLinear(inner, hidden, context, bias=True, columns=context.shard.span(inner))

    def forward(self, x: Tensor) -> Tensor:
        return self.all_reduce(self.c_proj(activate(self.c_fc(x), self.activation)))


class GPT2Layer(nn.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(spec.hidden_size, spec.norm_eps, context)
        self.attn = GPT2Attention(spec, layer, context)
        self.ln_2 = LayerNorm(spec.hidden_size, spec.norm_eps, context)
        self.mlp = GPT2MLP(spec, context)

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(CausalLM):
    checkpoint_prefixes = ("transformer.",)

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__(spec, context)
        self.wte, self.lm_head = embedding_and_head(
            spec.vocab_size, spec.hidden_size, context, tied=spec.tie_embeddings, name="wte"
        )
        self.wpe = Embedding(spec.max_position_embeddings, spec.hidden_size, context)
        self.h = nn.ModuleList(GPT2Layer(spec, layer, context) for layer in spec.layers)
        self.ln_f = LayerNorm(spec.hidden_size, spec.norm_eps, context)

    def forward(self, batch: Batch, caches: list[LayerCache], received: Tensor | None = None) -> Tensor:
        x = self.wte(batch.token_ids) + self.wpe(batch.positions) if received is None else received
        for layer, cache in zip(self.h, caches, strict=True):
            x = layer(x, batch, cache)
        return self.ln_f(x)

    def keep_stage(self, shard: ShardConfig) -> None:
        self.h = only(self.h, shard.layers)
        self._keep_tables(shard, "wte", "ln_f")
        if shard.stage:
            del self.wpe

    def needs(self, stored_name: str) -> bool:
        causal_mask = stored_name.endswith((".attn.bias", ".attn.masked_bias"))
        return not causal_mask and super().needs(stored_name)

    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config.refuse("add_cross_attention", "cross-attention")
        config.refuse("scale_attn_by_inverse_layer_idx", "scaling attention by the layer's index")
        hidden_size, num_heads = config.size("n_embd", 768), config.size("n_head", 12)
        head_dim, left_over = divmod(hidden_size, num_heads)
        if left_over:
            raise CheckpointError(f"config.json: n_head {num_heads} does not divide n_embd {hidden_size}")
        return ModelSpec(
            architecture=config.architecture,
            checkpoint_dtype=config.dtype(),
            vocab_size=config.size("vocab_size", 50257),
            hidden_size=hidden_size,
            intermediate_size=config.size("n_inner", 4 * hidden_size),
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=head_dim,
            max_position_embeddings=config.size("n_positions", 1024),
            layers=(LayerSpec(rope=None),) * config.size("n_layer", 12),
            norm_eps=config.number("layer_norm_epsilon", 1e-5, zero=True),
            activation=config.activation("activation_function", "gelu_new"),
            tie_embeddings=config.flag("tie_word_embeddings", True),
            attention_scale=head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0,
        )
