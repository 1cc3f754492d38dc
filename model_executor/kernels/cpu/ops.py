"""The `cpu` overload of each op: checks what the C++ takes on trust, and launches it."""

import math

import torch
from torch import Tensor

from compilation.native.launch import empty_strided
from compilation.ops import register_kernel
from compilation.ops.packing import packed_shape
from model_executor.kernels.cpu.library import kernels, panel_width

# The codes of vec.h.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2}


def _result(*shape: int) -> Tensor:
    strides = (shape[1], 1) if len(shape) == 2 else (shape[1] * shape[2], shape[2], 1)
    return empty_strided(shape, strides, torch.float32)


def _rows(x: Tensor, dims: int) -> tuple[Tensor | int, ...]:
    """Activations, and every stride but the last."""
    strides = x.stride()
    if x.dtype != torch.float32 or len(strides) != dims:
        raise ValueError(f"a CPU kernel needs fp32 in {dims} dimensions, not {x.dtype} {list(x.shape)}")
    if strides[-1] != 1:
        x = x.contiguous()
        strides = x.stride()
    return x, *strides[:-1]


def _dense(x: Tensor | None, dtype: torch.dtype, length: int | None = None) -> Tensor | None:
    if x is not None and (x.dtype != dtype or not x.is_contiguous() or length not in (None, x.shape[0])):
        raise ValueError(
            f"a CPU kernel needs contiguous {dtype} of length {length}, not {x.dtype} {list(x.shape)}"
        )
    return x


def _cache(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, int, int, int, int]:
    _, block_size, kv_heads, head_dim = keys.shape
    # The stride of a dimension of size 1 means nothing.
    if block_size > 1 and (keys.stride(1), keys.stride(3), values.stride(1)) != (1, block_size, head_dim):
        raise ValueError("the CPU kernels need a cache in the heads-first layout")
    return keys, values, _DTYPES[keys.dtype], kv_heads, head_dim, block_size


def _require_packed(weight: Tensor, parts: int, features: int, depth: int, *stacked: int) -> None:
    width = panel_width()
    if weight.shape != (*stacked, *packed_shape(parts, features, depth, width)) or not weight.is_contiguous():
        raise ValueError(
            f"the weight {list(weight.shape)} is not packed for {depth} inputs in panels of {width}"
        )


@register_kernel("packed_gated_linear", "cpu", recordable=True)
@register_kernel("packed_linear", "cpu", recordable=True)
def packed_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, part_features: int, activation: str | None = None
) -> Tensor:
    rows, depth = x.shape
    parts = 2 if activation else weight.shape[0]
    _require_packed(weight, parts, part_features, depth)
    out = _result(rows, part_features if activation else parts * part_features)
    kernels["packed_linear"](
        *_rows(x, 2), weight, _DTYPES[weight.dtype], _dense(bias, torch.float32, parts * part_features), out,
        rows, depth, parts, part_features, _ACTIVATIONS[activation], torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("packed_rows", "cpu", recordable=True)
def packed_rows(weight: Tensor, features: Tensor) -> Tensor:
    if weight.shape[3] != panel_width():
        raise ValueError(f"the weight {list(weight.shape)} is not packed in panels of {panel_width()}")
    out = _result(features.shape[0], weight.shape[2])
    kernels["packed_rows"](
        _dense(weight, weight.dtype, 1), _DTYPES[weight.dtype], _dense(features, torch.int64), out,
        *out.shape, torch.get_num_threads(),
    )  # fmt: skip
    return out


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
        *_rows(query, 3), *cache[:3], _dense(block_tables, torch.int32), table_width,
        _dense(query_starts, torch.int32, sequences + 1), _dense(seq_lens, torch.int32, sequences),
        _dense(out, torch.float32, tokens), tokens, sequences, heads, *cache[3:], window,
        torch.get_num_threads(), scale, softcap,
    )  # fmt: skip


@register_kernel("rms_norm", "cpu", recordable=True)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, *heads, size = x.shape
    out = _result(*x.shape)
    kernels["rms_norm"](
        *(_rows(x, 3) if heads else (*_rows(x, 2), 0)), _dense(weight, torch.float32, size), out,
        tokens, math.prod(heads), size, torch.get_num_threads(), eps,
    )  # fmt: skip
    return out


@register_kernel("add_rms_norm", "cpu", recordable=True)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tokens, size = x.shape
    out, total = _result(tokens, size), _result(tokens, size)
    kernels["add_rms_norm"](
        *_rows(x, 2), *_rows(residual, 2), _dense(weight, torch.float32, size), out, total,
        tokens, size, torch.get_num_threads(), eps,
    )  # fmt: skip
    return out, total


@register_kernel("gated_activation", "cpu", recordable=True)
def gated_activation(x: Tensor, activation: str) -> Tensor:
    out = _result(x.shape[0], x.shape[1] // 2)
    kernels["gated_activation"](
        *_rows(x, 2), out, *out.shape, _ACTIVATIONS[activation], torch.get_num_threads()
    )
    return out


@register_kernel("rotary_embedding", "cpu", recordable=True)
def rotary_embedding(x: Tensor, positions: Tensor, cos_sin: Tensor) -> Tensor:
    out = _result(*x.shape)
    kernels["rotary_embedding"](
        *_rows(x, 3), _dense(positions, torch.int64, x.shape[0]), _dense(cos_sin, torch.float32), out,
        *x.shape, cos_sin.shape[1], torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("write_kv_cache", "cpu", recordable=True)
def write_kv_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    tokens = key.shape[0]
    kernels["write_kv_cache"](
        *_rows(key, 3), *_rows(value, 3), *_cache(key_cache, value_cache), _dense(slots, torch.int64, tokens),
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
    out = _result(tokens, heads, head_dim)
    kernels["rope_and_cache"](
        *_rows(query, 3), *_rows(key, 3), *_rows(value, 3), *_cache(key_cache, value_cache),
        _dense(slots, torch.int64, tokens), _dense(positions, torch.int64, tokens),
        _dense(cos_sin, torch.float32), _dense(query_norm, torch.float32, head_dim),
        _dense(key_norm, torch.float32, head_dim), out,
        tokens, heads, cos_sin.shape[1], torch.get_num_threads(), eps,
    )  # fmt: skip
    return out


@register_kernel("mixture_of_experts", "cpu", recordable=True)
def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    renormalize: bool,
    activation: str,
) -> Tensor:
    (tokens, hidden), experts, inner = x.shape, router_logits.shape[1], down.shape[-2]
    _require_packed(gate_up, 2, inner, hidden, experts)
    _require_packed(down, 1, hidden, inner, experts)
    if router_logits.shape[0] != tokens or not 0 < top_k <= experts:
        raise ValueError(f"logits {list(router_logits.shape)} cannot route {tokens} rows to {top_k} experts")
    out = _result(tokens, hidden)
    kernels["mixture_of_experts"](
        *_rows(x, 2), *_rows(router_logits, 2), gate_up, gate_up.nbytes // experts,
        _dense(down, gate_up.dtype), down.nbytes // experts, _DTYPES[down.dtype], out,
        tokens, hidden, inner, experts, top_k, renormalize, _ACTIVATIONS[activation], torch.get_num_threads(),
    )  # fmt: skip
    return out
