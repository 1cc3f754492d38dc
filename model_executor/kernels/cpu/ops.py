"""The `cpu` overload of each op that reads no packed weight."""

import math

import torch
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.cache import EXPONENT_FEATURES
from compilation.ops.quantized import SCALE_BYTES
from model_executor.kernels.cpu.arguments import ACTIVATIONS, DTYPES, SCALED_FLOAT16, dense, result, strided
from model_executor.kernels.cpu.library import kernels


def _cache(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, int, int, int, int]:
    _, block_size, kv_heads, dim = values.shape
    # The stride of a dimension of size 1 means nothing.
    if block_size > 1 and (keys.stride(1), keys.stride(3), values.stride(1)) != (1, block_size, dim):
        raise ValueError("the CPU kernels need a cache in the heads-first layout")
    is_scaled = keys.dtype == torch.float16 and keys.shape[3] == dim + EXPONENT_FEATURES
    if keys.dtype != values.dtype or not (is_scaled or keys.shape == values.shape):
        raise ValueError(f"keys {list(keys.shape)} do not go with values {list(values.shape)}")
    head_dim = dim - SCALE_BYTES if keys.dtype == torch.int8 else dim
    return keys, values, SCALED_FLOAT16 if is_scaled else DTYPES[keys.dtype], kv_heads, head_dim, block_size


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
) -> None:
    tokens, heads, _ = query.shape
    sequences, table_width = block_tables.shape
    cache = _cache(key_cache, value_cache)
    kernels["paged_attention"](
        *strided(query, 3), *cache[:3], dense(block_tables, torch.int32), table_width,
        dense(query_starts, torch.int32, sequences + 1), dense(seq_lens, torch.int32, sequences),
        dense(out, torch.float32, tokens), tokens, sequences, heads, *cache[3:], window,
        torch.get_num_threads(), scale, softcap,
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


@register_kernel("rotary_embedding", "cpu", recordable=True)
def rotary_embedding(x: Tensor, positions: Tensor, cos_sin: Tensor) -> Tensor:
    out = result(*x.shape)
    kernels["rotary_embedding"](
        *strided(x, 3), dense(positions, torch.int64, x.shape[0]), dense(cos_sin, torch.float32), out,
        *x.shape, cos_sin.shape[1], torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("write_kv_cache", "cpu", recordable=True)
def write_kv_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    tokens = key.shape[0]
    kernels["write_kv_cache"](
        *strided(key, 3), *strided(value, 3), *_cache(key_cache, value_cache),
        dense(slots, torch.int64, tokens),
        tokens, torch.get_num_threads(),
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
) -> Tensor:
    tokens, heads, head_dim = query.shape
    out = result(tokens, heads, head_dim)
    kernels["rope_and_cache"](
        *strided(query, 3), *strided(key, 3), *strided(value, 3), *_cache(key_cache, value_cache),
        dense(slots, torch.int64, tokens), dense(positions, torch.int64, tokens),
        dense(cos_sin, torch.float32), dense(query_norm, torch.float32, head_dim),
        dense(key_norm, torch.float32, head_dim), out,
        tokens, heads, cos_sin.shape[1], torch.get_num_threads(), eps,
    )  # fmt: skip
    return out
