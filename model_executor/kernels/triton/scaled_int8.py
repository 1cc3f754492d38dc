# mypy: allow-untyped-defs
"""Rows of 8-bit codes that their fp32 scale follows: quantized activations, and entries of a cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.quantized import BLOCK, FP8_BLOCK, FP8_LARGEST, SCALE_BYTES, count_blocks
from model_executor.kernels.triton.layout import ELEMENTS_PER_PROGRAM, ceil_div

# An fp32 of this size has no bits for a fraction, so adding it rounds to the nearest even integer.
ROUNDER = tl.constexpr(1.5 * 2**23)
LARGEST_FP8 = tl.constexpr(FP8_LARGEST)


@triton.jit
def to_fp8_bits(x):
    """Of fp32 within E4M3's range. In integers, since only the newer GPUs convert."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude + 0x7FFFF + ((magnitude >> 20) & 1) - (120 << 23)) >> 20
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True)  # whose last bit is worth 2^-9
    return (tl.where(tl.abs(x) < 0.015625, subnormal, normal) & 127) | ((bits >> 24) & 128)


@triton.jit
def from_fp8_bits(bits):
    """The same bits in float16, which has an exponent bit more, mean a 256th as much."""
    bits = bits.to(tl.int32)
    half = (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def scale_address(row_starts, WIDTH: tl.constexpr):
    return (row_starts + WIDTH).to(tl.pointer_type(tl.float32))


@triton.jit
def store_scaled_int8(row_starts, x, rows_inside, WIDTH: tl.constexpr):
    """x is fp32, and zero past WIDTH. `row_starts` and `rows_inside` are columns. Rows of uint8 get FP8."""
    columns = tl.arange(0, x.shape[1])[None, :]
    largest = tl.max(tl.abs(x), axis=1, keep_dims=True)
    IS_FP8: tl.constexpr = row_starts.dtype.element_ty.is_uint8()
    TOP: tl.constexpr = LARGEST_FP8 if IS_FP8 else 127.0
    levels = x * tl.where(largest > 1e-30, TOP / largest, 0.0)
    codes = to_fp8_bits(levels).to(tl.uint8) if IS_FP8 else (levels + ROUNDER - ROUNDER).to(tl.int8)
    tl.store(row_starts + columns, codes, rows_inside & (columns < WIDTH))
    tl.store(scale_address(row_starts, WIDTH), largest / TOP, rows_inside)


@triton.jit
def _quantize_activations_kernel(
    x, out, token_stride, DEPTH: tl.constexpr, BLOCK: tl.constexpr, STORED: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    inputs = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + token * token_stride + inputs, inputs < DEPTH, 0.0).to(tl.float32)
    starts = out + (token * tl.cdiv(DEPTH, BLOCK) + blocks) * STORED
    store_scaled_int8(starts, values, blocks * BLOCK < DEPTH, BLOCK)


@triton.jit
def _round_to_fp8_kernel(
    x, codes, scales, token_stride, DEPTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr
):
    BLOCKS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    inputs = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + token * token_stride + inputs, inputs < DEPTH, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(values), axis=1, keep_dims=True)
    bits = to_fp8_bits(values * tl.where(largest > 1e-30, LARGEST_FP8 / largest, 0.0))
    tl.store(codes + token * (BLOCKS * BLOCK) + inputs, bits.to(tl.uint8), blocks < BLOCKS)
    # A maximum may drop NaN, but a sum does not.
    scale = largest / LARGEST_FP8 + tl.sum(values * 0.0, axis=1, keep_dims=True)
    tl.store(scales + token * BLOCKS + blocks, scale, blocks < BLOCKS)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bits, padded to whole blocks, and the scales. They lie apart, so that the bits load aligned."""
    (tokens, depth), tile = x.shape, ELEMENTS_PER_PROGRAM // FP8_BLOCK
    blocks = ceil_div(depth, FP8_BLOCK)
    codes, scales = (
        x.new_empty(tokens, blocks * FP8_BLOCK, dtype=torch.uint8),
        x.new_empty(tokens, blocks, dtype=torch.float32),
    )
    _round_to_fp8_kernel[tokens, ceil_div(blocks, tile)](
        x, codes, scales, x.stride(0), DEPTH=depth, BLOCK=FP8_BLOCK, TILE=tile
    )
    return codes, scales


@register_kernel("quantize_activations", "triton")
def quantize_activations(x: Tensor) -> Tensor:
    tokens, depth = x.shape
    blocks, tile = count_blocks(depth), ELEMENTS_PER_PROGRAM // BLOCK
    out = x.new_empty(tokens, blocks, BLOCK + SCALE_BYTES, dtype=torch.int8)
    _quantize_activations_kernel[tokens, ceil_div(blocks, tile)](
        x, out, x.stride(0), DEPTH=depth, BLOCK=BLOCK, STORED=out.shape[2], TILE=tile
    )
    return out
