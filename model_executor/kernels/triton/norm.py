# mypy: allow-untyped-defs
"""RMSNorm, alone or after a residual add."""

import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.layout import ceil_div, head_tile, next_power_of_2


@triton.jit
def inverse_rms(rows, eps, WIDTH: tl.constexpr):
    """Of each fp32 row, as a column. Features past WIDTH must be zero."""
    return tl.rsqrt(tl.sum(rows * rows, axis=1) / WIDTH + eps)[:, None]


@triton.jit
def _rms_norm_kernel(
    x,
    weight,
    out,
    token_stride,
    head_stride,
    eps,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    features = tl.arange(0, TILE_FEATURES)[None, :]
    inside = (heads < HEADS) & (features < WIDTH)
    rows = tl.load(x + token * token_stride + heads * head_stride + features, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + features, features < WIDTH, 0.0)
    tl.store(
        out + (token * HEADS + heads) * WIDTH + features, rows * inverse_rms(rows, eps, WIDTH) * gain, inside
    )


@triton.jit
def _add_rms_norm_kernel(
    x, residual, weight, out, total, x_stride, residual_stride, eps, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, TILE)[None, :]
    inside = features < WIDTH
    row = tl.load(x + token * x_stride + features, inside, 0.0).to(tl.float32)
    row += tl.load(residual + token * residual_stride + features, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + features, inside, 0.0)
    # The norm sees the rounded sum, as it does when the two ops run apart.
    rounded = row.to(total.dtype.element_ty)
    tl.store(total + token * WIDTH + features, rounded, inside)
    row = rounded.to(tl.float32)
    tl.store(out + token * WIDTH + features, row * inverse_rms(row, eps, WIDTH) * gain, inside)


def _warps(elements: int) -> int:
    """About 16 elements a thread: the whole row stays in registers, and is read once."""
    return min(max(elements // (16 * 32), 4), 16)


@register_kernel("rms_norm", "triton")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, width = x.shape if x.dim() == 3 else (x.shape[0], 1, x.shape[1])
    tile_heads, tile_features = head_tile(heads, width)
    out = x.new_empty(x.shape)
    _rms_norm_kernel[tokens, ceil_div(heads, tile_heads)](
        x,
        weight,
        out,
        x.stride(0),
        x.stride(-2),
        eps,
        HEADS=heads,
        WIDTH=width,
        TILE_HEADS=tile_heads,
        TILE_FEATURES=tile_features,
        num_warps=_warps(tile_heads * tile_features),
    )
    return out


@register_kernel("add_rms_norm", "triton")
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    tile = next_power_of_2(width)
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    _add_rms_norm_kernel[(tokens,)](
        x,
        residual,
        weight,
        out,
        total,
        x.stride(0),
        residual.stride(0),
        eps,
        width,
        tile,
        num_warps=_warps(tile),
    )
    return out, total
