"""Self-attention, over the paged cache or within a step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from kv.specs import EVERY_TOKEN, Reach
from model_executor.attention.backends import get_attention_backend
from model_executor.config import ShardConfig
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext, StatefulLayer
from model_executor.layers.linear import Linear
from model_executor.layers.rope_spec import RopeSpec
from model_executor.layers.rotary import RotaryEmbedding


@dataclass(frozen=True)
class Heads:
    """Those of the whole layer, on all ranks together. A `window`, `softcap` or `chunk` of 0 is none."""

    queries: int
    kv: int
    dim: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    chunk: int = 0
    # 0 is `dim`.
    value_dim: int = 0

    def rows(self, shard: ShardConfig) -> list[range]:
        """A rank's features among all the queries, keys and values, in that order."""
        queries, kv = shard.span(self.queries), shard.kv_span(self.kv)
        parts = (queries, 0), (kv, self.queries), (kv, self.queries + self.kv)
        return [
            range((first + span.start) * self.dim, (first + span.stop) * self.dim) for span, first in parts
        ]


class CachedAttention(nn.Module):
    """Attends to keys and values that are in the cache already. Takes [T, heads * D] or [T, heads, D]."""

    written_by_steps = ("ahead",)

    def __init__(self, heads: Heads, context: BuildContext) -> None:
        super().__init__()
        self.query_heads = (len(context.shard.span(heads.queries)), heads.dim)
        self.value_dim = heads.value_dim or heads.dim
        self.options = (heads.scale, heads.window, heads.softcap, heads.chunk)
        self.attention_op = context.ops.kernel("paged_attention")
        self.ahead: Tensor | None
        self.register_buffer("ahead", context.images.ahead if context.images else None, persistent=False)

    def attend(self, query: Tensor, batch: Batch, cache: LayerCache, *by_head: Tensor | None) -> Tensor:
        """`by_head` are the op's sinks, slopes and latent query."""
        query = query.view(query.shape[0], *self.query_heads)
        # Allocated outside the op, so that its address is fixed for the graph that reads it.
        out = query.new_empty(*query.shape[:2], self.value_dim)
        sequences = (cache.block_tables, batch.query_starts, batch.seq_lens)
        if self.ahead is not None:
            by_head = (*(*by_head, None, None, None)[:3], self.ahead)
        self.attention_op(query, *cache.tensors, *sequences, out, *self.options, *by_head)
        return out.flatten(1)


class PagedAttention(CachedAttention, StatefulLayer):
    """Stores the step's keys and values, then attends."""

    def __init__(self, heads: Heads, context: BuildContext, reach: Reach | None = None) -> None:
        """`reach` is given if other layers read this one's cache too."""
        super().__init__(heads, context)
        self.kv_heads = len(context.shard.kv_span(heads.kv))
        reach = Reach(heads.window, heads.chunk) if reach is None else reach
        backend = get_attention_backend(context.ops.attention_backend)
        if reach.span >= context.max_model_len or not backend.skips_hidden_blocks:
            reach = EVERY_TOKEN
        self.state = context.kv_format.spec(self.kv_heads, heads.dim, self.value_dim, reach)
        self.write_kv_cache = context.ops.kernel("write_kv_cache")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        cache: LayerCache,
        *by_head: Tensor | None,
    ) -> Tensor:
        heads = (query.shape[0], self.kv_heads)
        key, value = key.view(*heads, self.query_heads[1]), value.view(*heads, self.value_dim)
        self.write_kv_cache(key, value, *cache.tensors, cache.slots)
        return self.attend(query, batch, cache, *by_head)


class EncoderAttention(nn.Module):
    """Looks both ways within each sequence of a step, and keeps nothing. Takes [T, heads, D]."""

    def __init__(self, scale: float, window: int, context: BuildContext) -> None:
        super().__init__()
        self.attention_op, self.options = context.ops.kernel("encoder_attention"), (scale, window)
        self.dtype = context.activation_dtype

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
        query, key, value = query.to(self.dtype), key.to(self.dtype), value.to(self.dtype)
        # Allocated outside the op, so that its address is fixed for the graph that reads it.
        out = query.new_empty(query.shape)
        bias = None if bias is None else bias.contiguous()
        self.attention_op(query, key, value, bias, batch.query_starts, out, *self.options)
        return out


class SelfAttention(nn.Module):
    """`head_norm` makes the norms of queries and keys. With `stored_merged`, checkpoints have qkv_proj."""

    def __init__(
        self,
        hidden: int,
        heads: Heads,
        rope: RopeSpec,
        context: BuildContext,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        stored_merged: bool = False,
        head_norm: Callable[[], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.head_dim, self.all_reduce = heads.dim, context.all_reduce
        query_size, kv_size, rows = heads.queries * heads.dim, heads.kv * heads.dim, heads.rows(context.shard)
        self.heads = [len(features) // heads.dim for features in rows]
        parts = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        outputs, groups = sum(parts.values()) if stored_merged else parts, sum(self.heads) // self.heads[-1]
        self.qkv_proj = Linear(hidden, outputs, context, bias=qkv_bias, rows=rows, balanced_parts=groups)
        self.rotary = RotaryEmbedding(rope, context)
        self.attention = PagedAttention(heads, context)
        self.o_proj = Linear(query_size, hidden, context, bias=output_bias, columns=rows[0])
        self.q_norm = head_norm() if head_norm else None
        self.k_norm = head_norm() if head_norm else None

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        query, key, value = self.qkv_proj(x).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = self.rotary(query, batch.positions), self.rotary(key, batch.positions)
        return self.all_reduce(self.o_proj(self.attention(query, key, value, batch, cache)))
