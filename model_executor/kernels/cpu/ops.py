"""The `cpu` overload of each op that reads no packed weight."""

import math
from typing import Any

import torch
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.cache import EXPONENT_FEATURES
from compilation.ops.quantized import SCALE_BYTES
from model_executor.kernels.cpu.arguments import (
    ACTIVATIONS,
    DOUBLE_INT8,
    DTYPES,
    SCALED_FLOAT16,
    dense,
    result,
    strided,
)
from model_executor.kernels.cpu.library import kernels

_ATTENTION = {dtype: f"paged_attention_{str(dtype).removeprefix('torch.')}" for dtype in DTYPES}


def _cache(keys: Tensor, values: Tensor, head_dim: int, value_dim: int) -> tuple[Any, ...]:
    _, block_size, kv_heads, dim = values.shape
    # The stride of a dimension of size 1 means nothing.
    if block_size > 1 and (keys.stride(1), keys.stride(3), values.stride(1)) != (1, block_size, dim):
        raise ValueError("the CPU kernels need a cache in the heads-first layout")
    is_scaled = keys.dtype == torch.float16 and keys.shape[3] == head_dim + EXPONENT_FEATURES
    is_double = keys.dtype == torch.int8 and keys.shape[3] == 2 * head_dim + SCALE_BYTES
    extra = SCALE_BYTES if keys.element_size() == 1 else 0
    key_shape = (*values.shape[:3], head_dim * (1 + is_double) + extra + is_scaled * EXPONENT_FEATURES)
    if keys.dtype != values.dtype or keys.shape != key_shape or dim != value_dim + extra:
        raise ValueError(
            f"keys {list(keys.shape)} do not go with values {list(values.shape)} "
            f"for heads of {head_dim} and {value_dim}"
        )
    dtype = SCALED_FLOAT16 if is_scaled else DOUBLE_INT8 if is_double else DTYPES[keys.dtype]
    return keys, values, dtype, kv_heads, head_dim, value_dim, block_size


def _rotation(head_dim: int, cos_sin: Tensor, interleaved: bool, offset: int) -> tuple[int, bool, int]:
    size = cos_sin.shape[1]
    if not 0 <= offset <= head_dim - size:
        raise ValueError(f"a head of {head_dim} has no {size} features to rotate from {offset} on")
    return size, interleaved, offset


@register_kernel("paged_attention", "cpu", recordable=True)
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    softcap: float,
    chunk: int = 0,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    latent_query: Tensor | None = None,
    ahead: Tensor | None = None,
) -> None:
    tokens, heads, head_dim = query.shape
    sequences, table_width = block_tables.shape
    cache = _cache(key_cache, value_cache, head_dim, out.shape[2])
    if latent_query is not None and latent_query.shape != out.shape:
        raise ValueError(
            f"a latent query {list(latent_query.shape)} does not suit the values of {list(out.shape)}"
        )
    if ahead is not None and len(ahead) < tokens:
        raise ValueError(f"ahead has {len(ahead)} entries for {tokens} tokens")
    kernels[_ATTENTION[key_cache.dtype]](
        *strided(query, 3), *cache[:3], dense(block_tables, torch.int32), table_width,
        dense(query_starts, torch.int32, sequences + 1), dense(seq_lens, torch.int32, sequences),
        dense(sinks, torch.float32, heads), dense(slopes, torch.float32, heads),
        *((None, 0, 0) if latent_query is None else strided(latent_query, 3)),
        dense(ahead, torch.int32), dense(out, torch.float32, tokens), tokens, sequences, heads,
        *cache[3:], window, chunk, torch.get_num_threads(), scale, softcap,
    )  # fmt: skip


@register_kernel("rms_norm", "cpu", recordable=True)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, *heads, size = x.shape
    out = result(*x.shape)
    kernels["rms_norm"](
        *(strided(x, 3) if heads else (*strided(x, 2), 0)), dense(weight, torch.float32, size), out,
        tokens, math.prod(heads), size, torch.get_num_threads(), eps,
    )  # fmt: skip
    return out


@register_kernel("layer_norm", "cpu", recordable=True)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    vectors, out = (dense(each, torch.float32, x.shape[1]) for each in (weight, bias)), result(*x.shape)
    kernels["layer_norm"](*strided(x, 2), *vectors, out, *x.shape, torch.get_num_threads(), eps)
    return out


@register_kernel("add_rms_norm", "cpu", recordable=True)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tokens, size = x.shape
    out, total = result(tokens, size), result(tokens, size)
    kernels["add_rms_norm"](
        *strided(x, 2), *strided(residual, 2), dense(weight, torch.float32, size), out, total,
        tokens, size, torch.get_num_threads(), eps,
    )  # fmt: skip
    return out, total


@register_kernel("gated_activation", "cpu", recordable=True)
def gated_activation(x: Tensor, activation: str) -> Tensor:
    out = result(x.shape[0], x.shape[1] // 2)
    kernels["gated_activation"](
        *strided(x, 2), out, *out.shape, ACTIVATIONS[activation], torch.get_num_threads()
    )
    return out


@register_kernel("table_rows", "cpu", recordable=True)
def table_rows(table: Tensor, ids: Tensor) -> Tensor:
    if not (table.is_floating_point() and table.dtype in DTYPES and ids.dtype == torch.int64):
        raise ValueError(f"the CPU kernel cannot look {ids.dtype} ids up in a table of {table.dtype}")
    (count, size), (tokens,) = table.shape, ids.shape
    out = result(tokens, size)
    kernels["table_rows"](
        dense(table, table.dtype), DTYPES[table.dtype], count, ids.stride(0), ids, out,
        tokens, size, torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("softcap", "cpu", recordable=True)
def softcap(x: Tensor, cap: float) -> Tensor:
    rows, out = x.reshape(-1, x.shape[-1]), result(*x.shape)
    kernels["softcap"](*strided(rows, 2), out, *rows.shape, torch.get_num_threads(), cap)
    return out


@register_kernel("top_k", "cpu", recordable=True)
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    *leading, size = x.shape
    if x.dtype != torch.float32 or not 0 < k <= size:
        raise ValueError(f"the CPU kernel cannot find the {k} largest of {x.dtype} {list(x.shape)}")
    rows = x.reshape(-1, *(1, *x.shape)[-2:])  # up to three dimensions keep any strides, with no copy
    values, indices = result(*leading, k), result(*leading, k, dtype=torch.int64)
    kernels["top_k"](rows, *rows.stride(), values, indices, *rows.shape, k, torch.get_num_threads())
    return values, indices


@register_kernel("rotary_embedding", "cpu", recordable=True)
def rotary_embedding(
    x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool = False, offset: int = 0
) -> Tensor:
    out = result(*x.shape)
    kernels["rotary_embedding"](
        *strided(x, 3), dense(positions, torch.int64, x.shape[0]), dense(cos_sin, torch.float32), out,
        *x.shape, *_rotation(x.shape[2], cos_sin, interleaved, offset), torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("write_kv_cache", "cpu", recordable=True)
def write_kv_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    tokens = key.shape[0]
    kernels["write_kv_cache"](
        *strided(key, 3), *strided(value, 3), *_cache(key_cache, value_cache, key.shape[2], value.shape[2]),
        dense(slots, torch.int64, tokens), tokens, torch.get_num_threads(),
    )  # fmt: skip


@register_kernel("rope_and_cache", "cpu", recordable=True)
def rope_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    interleaved: bool = False,
    offset: int = 0,
) -> Tensor:
    tokens, heads, head_dim = query.shape
    out = result(tokens, heads, head_dim)
    kernels["rope_and_cache"](
        *strided(query, 3), *strided(key, 3), *strided(value, 3),
        *_cache(key_cache, value_cache, head_dim, value.shape[2]),
        dense(slots, torch.int64, tokens), dense(positions, torch.int64, tokens),
        dense(cos_sin, torch.float32), dense(query_norm, torch.float32, head_dim),
        dense(key_norm, torch.float32, head_dim), out,
        tokens, heads, *_rotation(head_dim, cos_sin, interleaved, offset), torch.get_num_threads(), eps,
    )  # fmt: skip
    return out
