# mypy: allow-untyped-defs
"""Rows of int8 codes that their fp32 scale follows: quantized activations, and entries of an int8 cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.quantized import BLOCK, SCALE_BYTES, count_blocks
from model_executor.kernels.triton.layout import ELEMENTS_PER_PROGRAM, ceil_div

# An fp32 of this size has no bits for a fraction, so adding it rounds to the nearest even integer.
ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def scale_address(row_starts, WIDTH: tl.constexpr):
    return (row_starts + WIDTH).to(tl.pointer_type(tl.float32))


@triton.jit
def store_scaled_int8(row_starts, x, rows_inside, WIDTH: tl.constexpr):
    """x is fp32, and zero past WIDTH. `row_starts` and `rows_inside` are columns."""
    columns = tl.arange(0, x.shape[1])[None, :]
    largest = tl.max(tl.abs(x), axis=1, keep_dims=True)
    codes = x * tl.where(largest > 1e-30, 127 / largest, 0.0) + ROUNDER - ROUNDER
    tl.store(row_starts + columns, codes.to(tl.int8), rows_inside & (columns < WIDTH))
    tl.store(scale_address(row_starts, WIDTH), largest / 127, rows_inside)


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


@register_kernel("quantize_activations", "triton")
def quantize_activations(x: Tensor) -> Tensor:
    tokens, depth = x.shape
    blocks, tile = count_blocks(depth), ELEMENTS_PER_PROGRAM // BLOCK
    out = x.new_empty(tokens, blocks, BLOCK + SCALE_BYTES, dtype=torch.int8)
    _quantize_activations_kernel[tokens, ceil_div(blocks, tile)](
        x, out, x.stride(0), DEPTH=depth, BLOCK=BLOCK, STORED=out.shape[2], TILE=tile
    )
    return out
