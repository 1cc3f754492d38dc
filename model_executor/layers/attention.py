"""Self-attention over the paged cache."""

from torch import Tensor, nn

from model_executor.distributed.config import ShardConfig
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext
from model_executor.layers.linear import Linear
from model_executor.layers.norm import RMSNorm
from model_executor.layers.rotary import RotaryEmbedding
from model_executor.models.spec import LayerSpec, ModelSpec


def qkv_rows(spec: ModelSpec, shard: ShardConfig) -> list[range]:
    """A rank's features among all the queries, keys and values, in that order."""
    queries, kv = shard.span(spec.num_heads), shard.kv_span(spec.num_kv_heads)
    parts = (queries, 0), (kv, spec.num_heads), (kv, spec.num_heads + spec.num_kv_heads)
    return [
        range((first + heads.start) * spec.head_dim, (first + heads.stop) * spec.head_dim)
        for heads, first in parts
    ]


class PagedAttention(nn.Module):
    """Stores the step's keys and values, then attends. Takes [T, heads * D] or [T, heads, D]."""

    def __init__(self, spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> None:
        super().__init__()
        self.query_heads = (len(context.shard.span(spec.num_heads)), spec.head_dim)
        self.kv_heads = (context.shard.kv_heads(spec.num_kv_heads), spec.head_dim)
        self.options = (spec.attention_scale, layer.window, spec.attention_softcap)
        self.write_kv_cache = context.ops.kernel("write_kv_cache")
        self.attend = context.ops.kernel("paged_attention")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        tokens = query.shape[0]
        key, value = key.view(tokens, *self.kv_heads), value.view(tokens, *self.kv_heads)
        self.write_kv_cache(key, value, *cache, batch.slots)
        query = query.view(tokens, *self.query_heads)
        # Allocated outside the op, so that its address is fixed for the graph that reads it.
        out = query.new_empty(query.shape)
        self.attend(query, *cache, batch.block_tables, batch.query_starts, batch.seq_lens, out, *self.options)
        return out.flatten(1)


class SelfAttention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, context: BuildContext) -> None:
        super().__init__()
        assert layer.rope is not None
        self.head_dim, self.shard = spec.head_dim, context.shard
        query_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        rows = qkv_rows(spec, self.shard)
        self.heads = [len(features) // spec.head_dim for features in rows]
        parts = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        outputs = sum(parts.values()) if spec.stored_merged else parts
        self.qkv_proj = Linear(
            spec.hidden_size,
            outputs,
            context,
            bias=spec.qkv_bias,
            rows=rows,
            balanced_parts=sum(self.heads) // self.heads[-1],
        )
        self.rotary = RotaryEmbedding(layer.rope, context)
        self.attention = PagedAttention(spec, layer, context)
        self.o_proj = Linear(query_size, spec.hidden_size, context, bias=spec.output_bias, columns=rows[0])
        self.q_norm = RMSNorm(spec.head_dim, spec, context) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, spec, context) if spec.qk_norm else None

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        query, key, value = self.qkv_proj(x).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = self.rotary(query, batch.positions), self.rotary(key, batch.positions)
        return self.shard.all_reduce(self.o_proj(self.attention(query, key, value, batch, cache)))
