# mypy: allow-untyped-defs
"""Rotary embedding and the cache write, apart and as one launch. A program takes some heads of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.layout import ceil_div, head_tile, require_readable_caches
from model_executor.kernels.triton.norm import inverse_rms
from model_executor.kernels.triton.scaled_int8 import store_scaled_int8


@triton.jit
def _load_rotated(
    head_starts,
    features,
    inside,
    angles,
    norm,
    eps,
    D: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
):
    """Loads heads, normalises them if `norm` is given, and rotates them by the [cos | sin] at `angles`."""
    dtype: tl.constexpr = head_starts.dtype.element_ty
    # Features that do not turn get a partner and an angle too, so that these loads need no mask.
    places = tl.maximum(features - OFFSET, 0) if OFFSET else features
    if INTERLEAVED:
        pairs, is_first = places // 2 % HALF, places % 2 == 0
    else:
        pairs, is_first = places % HALF, places < HALF
    partners = OFFSET + (places ^ 1 if INTERLEAVED else places + HALF) % (2 * HALF)
    x = tl.load(head_starts + features, inside, 0.0).to(tl.float32)
    partner = tl.load(head_starts + partners, inside, 0.0).to(tl.float32)
    cos = tl.load(angles + pairs)
    sin = tl.load(angles + HALF + pairs)
    if norm is not None:
        factor = inverse_rms(x, eps, D)
        # Rounded in between, as when the two ops run apart.
        x = (x * factor * tl.load(norm + features, features < D, 0.0)).to(dtype).to(tl.float32)
        partner = (partner * factor * tl.load(norm + partners)).to(dtype).to(tl.float32)
    rotated = x * cos + partner * tl.where(is_first, -sin, sin)
    return tl.where((features >= OFFSET) & (places < 2 * HALF), rotated, x).to(dtype)


@triton.jit
def _store_heads(head_starts, x, features, written, D: tl.constexpr, LIMIT: tl.constexpr):
    """An 8-bit cache gets a scale for each head. Any other saturates at LIMIT."""
    if head_starts.dtype.element_ty.is_int():
        store_scaled_int8(head_starts, x.to(tl.float32), written, D)
    else:
        saturated = tl.clamp(x.to(tl.float32), -LIMIT, LIMIT, tl.PropagateNan.ALL)
        tl.store(head_starts + features, saturated, written & (features < D))


def _limit(cache: Tensor) -> float | None:
    return torch.finfo(cache.dtype).max if cache.is_floating_point() else None


# Positions and slots may be slices of one buffer, aligned differently at each batch size.
@triton.jit(do_not_specialize=["positions"])
def _rotary_embedding_kernel(
    x,
    positions,
    cos_sin,
    out,
    token_stride,
    head_stride,
    angles_stride,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    features = tl.arange(0, TILE_FEATURES)[None, :]
    inside = (heads < HEADS) & (features < D)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * angles_stride
    head_starts = x + token * token_stride + heads * head_stride
    rotated = _load_rotated(head_starts, features, inside, angles, None, 0.0, D, HALF, INTERLEAVED, OFFSET)
    tl.store(out + (token * HEADS + heads) * D + features, rotated, inside)


@triton.jit(do_not_specialize=["slots"])
def _write_kv_cache_kernel(
    key,
    value,
    key_cache,
    value_cache,
    slots,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    VALUE_D: tl.constexpr,
    STORED: tl.constexpr,
    VALUE_STORED: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    features = tl.arange(0, TILE_FEATURES)[None, :]
    inside = (heads < KV_HEADS) & (features < D)
    slot = tl.load(slots + token).to(tl.int64)
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + features, inside, 0.0)
    value_starts = value + token * value_token_stride + heads * value_head_stride
    values = tl.load(value_starts + features, (heads < KV_HEADS) & (features < VALUE_D), 0.0)
    entries, written = slot * KV_HEADS + heads, (heads < KV_HEADS) & (slot >= 0)
    _store_heads(key_cache + entries * STORED, keys, features, written, D, LIMIT)
    _store_heads(value_cache + entries * VALUE_STORED, values, features, written, VALUE_D, LIMIT)


@triton.jit(do_not_specialize=["positions", "slots"])
def _rope_and_cache_kernel(
    query,
    key,
    value,
    positions,
    cos_sin,
    key_cache,
    value_cache,
    slots,
    query_norm,
    key_norm,
    out,
    query_token_stride,
    query_head_stride,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    angles_stride,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
    VALUE_D: tl.constexpr,
    STORED: tl.constexpr,
    VALUE_STORED: tl.constexpr,
    LIMIT: tl.constexpr,
    QUERY_TILES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
):
    """A token's first QUERY_TILES programs take its query heads, and the others its keys and values."""
    token = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    features = tl.arange(0, TILE_FEATURES)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * angles_stride
    if tile < QUERY_TILES:
        heads = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        inside = (heads < HEADS) & (features < D)
        query_starts = query + token * query_token_stride + heads * query_head_stride
        queries = _load_rotated(
            query_starts, features, inside, angles, query_norm, eps, D, HALF, INTERLEAVED, OFFSET
        )
        tl.store(out + (token * HEADS + heads) * D + features, queries, inside)
    else:
        heads = (tile - QUERY_TILES) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        inside = (heads < KV_HEADS) & (features < D)
        slot = tl.load(slots + token).to(tl.int64)
        value_starts = value + token * value_token_stride + heads * value_head_stride
        values = tl.load(value_starts + features, (heads < KV_HEADS) & (features < VALUE_D), 0.0)
        key_starts = key + token * key_token_stride + heads * key_head_stride
        keys = _load_rotated(
            key_starts, features, inside, angles, key_norm, eps, D, HALF, INTERLEAVED, OFFSET
        )
        entries, written = slot * KV_HEADS + heads, (heads < KV_HEADS) & (slot >= 0)
        _store_heads(key_cache + entries * STORED, keys, features, written, D, LIMIT)
        _store_heads(value_cache + entries * VALUE_STORED, values, features, written, VALUE_D, LIMIT)


@register_kernel("rotary_embedding", "triton")
def rotary_embedding(
    x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool = False, offset: int = 0
) -> Tensor:
    tokens, heads, head_size = x.shape
    tile_heads, tile_features = head_tile(heads, head_size)
    out = x.new_empty(x.shape)
    _rotary_embedding_kernel[tokens, ceil_div(heads, tile_heads)](
        x,
        positions,
        cos_sin,
        out,
        *x.stride()[:2],
        cos_sin.stride(0),
        HEADS=heads,
        D=head_size,
        HALF=cos_sin.shape[1] // 2,
        INTERLEAVED=interleaved,
        OFFSET=offset,
        TILE_HEADS=tile_heads,
        TILE_FEATURES=tile_features,
    )
    return out


@register_kernel("write_kv_cache", "triton")
def write_kv_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    require_readable_caches(key_cache, value_cache)
    tokens, kv_heads, head_size = key.shape
    tile_heads, tile_features = head_tile(kv_heads, max(head_size, value.shape[2]))
    _write_kv_cache_kernel[tokens, ceil_div(kv_heads, tile_heads)](
        key,
        value,
        key_cache,
        value_cache,
        slots,
        *key.stride()[:2],
        *value.stride()[:2],
        KV_HEADS=kv_heads,
        D=head_size,
        VALUE_D=value.shape[2],
        STORED=key_cache.shape[3],
        VALUE_STORED=value_cache.shape[3],
        LIMIT=_limit(key_cache),
        TILE_HEADS=tile_heads,
        TILE_FEATURES=tile_features,
    )


@register_kernel("rope_and_cache", "triton")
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
    require_readable_caches(key_cache, value_cache)
    if query_norm is None or key_norm is None:
        query_norm = key_norm = None
    tokens, heads, head_size = query.shape
    kv_heads = key.shape[1]
    tile_heads, tile_features = head_tile(heads, max(head_size, value.shape[2]))
    query_tiles = ceil_div(heads, tile_heads)
    out = query.new_empty(query.shape)
    _rope_and_cache_kernel[tokens, query_tiles + ceil_div(kv_heads, tile_heads)](
        query,
        key,
        value,
        positions,
        cos_sin,
        key_cache,
        value_cache,
        slots,
        query_norm,
        key_norm,
        out,
        *query.stride()[:2],
        *key.stride()[:2],
        *value.stride()[:2],
        cos_sin.stride(0),
        eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=head_size,
        HALF=cos_sin.shape[1] // 2,
        INTERLEAVED=interleaved,
        OFFSET=offset,
        VALUE_D=value.shape[2],
        STORED=key_cache.shape[3],
        VALUE_STORED=value_cache.shape[3],
        LIMIT=_limit(key_cache),
        QUERY_TILES=query_tiles,
        TILE_HEADS=tile_heads,
        TILE_FEATURES=tile_features,
    )
    return out
