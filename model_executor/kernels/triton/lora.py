# mypy: allow-untyped-defs
"""Adds each row's adapter in two launches: down to its rank, then up onto the layer's output.

A program takes a tile of rows and goes through the slots among them, so rows need no sorting, and the grid
depends on no tensor's contents.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.lora import MAX_SOURCES, PANEL, require_layout, require_output_of
from model_executor.kernels.triton.layout import ceil_div

_ROWS, _STEP = 32, 64
# A decode step has few rows, so the inputs are split too. The second kernel adds the parts up, in order.
_MAX_SPLITS, _SPLIT_DEPTH = 8, 512


@triton.jit(do_not_specialize=["tokens"])
def _lora_shrink_kernel(
    x,
    slots,
    ranks,
    down,
    narrow,
    tokens,
    row_stride,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    SOURCES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    block, split, lanes = tl.program_id(1), tl.program_id(2), tl.arange(0, PANEL)
    target = narrow + ((rows[:, None] * SPLITS + split) * (SOURCES * BLOCKS) + block) * PANEL + lanes[None, :]
    left = tl.load(slots + rows, rows < tokens, -1)
    slot = tl.max(left)
    while slot >= 0:
        own = left == slot
        if block % BLOCKS * PANEL < tl.load(ranks + slot * SOURCES + block // BLOCKS):
            matrix = down + (slot.to(tl.int64) * (SOURCES * BLOCKS) + block) * (DEPTH * PANEL)
            sums = tl.zeros([ROWS, PANEL], tl.float32)
            for start in range(0, SPAN, STEP):
                steps = split * SPAN + start + tl.arange(0, STEP)
                inside = steps < DEPTH
                inputs = tl.load(
                    x + rows[:, None] * row_stride + steps[None, :], own[:, None] & inside[None, :], 0.0
                )
                weights = tl.load(matrix + steps[:, None] * PANEL + lanes[None, :], inside[:, None], 0.0)
                sums = tl.dot(inputs, weights, sums, input_precision="ieee")
            tl.store(target, sums, own[:, None])
        left = tl.where(own, -1, left)
        slot = tl.max(left)


@triton.jit(do_not_specialize=["tokens"])
def _lora_expand_kernel(
    base,
    slots,
    ranks,
    up,
    narrow,
    out,
    tokens,
    row_stride,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    PANELS: tl.constexpr,
    SOURCES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """FIRST, SECOND and THIRD are the sources' widths. A program's features lie within one source."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    tile, lanes = tl.program_id(1), tl.arange(0, PANEL)
    first_tiles, second_tiles = (FIRST + STEP - 1) // STEP, (SECOND + STEP - 1) // STEP
    past_first = (tile >= first_tiles).to(tl.int32)
    past_second = (tile >= first_tiles + second_tiles).to(tl.int32)
    source = past_first + past_second
    features = (tile - past_first * first_tiles - past_second * second_tiles) * STEP + tl.arange(0, STEP)
    inside = features < FIRST + past_first * (SECOND - FIRST) + past_second * (THIRD - SECOND)
    panel = past_first * ((FIRST + PANEL - 1) // PANEL) + past_second * ((SECOND + PANEL - 1) // PANEL)
    offsets = (panel + features // PANEL) * (BLOCKS * PANEL * PANEL) + features % PANEL
    parts = narrow + (rows[:, None] * (SPLITS * SOURCES) + source) * (BLOCKS * PANEL) + lanes[None, :]

    sums = tl.zeros([ROWS, STEP], tl.float32)
    left = tl.load(slots + rows, rows < tokens, -1)
    slot = tl.max(left)
    while slot >= 0:
        own = left == slot
        matrix = up + slot.to(tl.int64) * (PANELS * BLOCKS * PANEL * PANEL) + offsets[None, :]
        for start in range(0, tl.load(ranks + slot * SOURCES + source), PANEL):
            inputs = tl.zeros([ROWS, PANEL], tl.float32)
            for split in tl.static_range(SPLITS):
                inputs += tl.load(parts + split * (SOURCES * BLOCKS * PANEL) + start, own[:, None], 0.0)
            weights = tl.load(matrix + (start + lanes[:, None]) * PANEL, inside[None, :], 0.0)
            sums = tl.dot(inputs.to(weights.dtype), weights, sums, input_precision="ieee")
        left = tl.where(own, -1, left)
        slot = tl.max(left)

    columns = (past_first * FIRST + past_second * SECOND + features)[None, :]
    exists = (rows < tokens)[:, None] & inside[None, :]
    sums += tl.load(base + rows[:, None] * row_stride + columns, exists).to(tl.float32)
    tl.store(out + rows[:, None] * (FIRST + SECOND + THIRD) + columns, sums, exists)


@register_kernel("add_lora", "triton")
def add_lora(
    base: Tensor, x: Tensor, slots: Tensor, ranks: Tensor, down: Tensor, up: Tensor, widths: list[int]
) -> Tensor:
    require_output_of(base, x)
    require_layout(x, base.shape[1], slots, ranks, down, up, widths)
    (tokens, depth), (sources, blocks) = x.shape, down.shape[1:3]
    splits = min(_MAX_SPLITS, ceil_div(depth, _SPLIT_DEPTH))
    narrow = x.new_empty(tokens, splits, sources * blocks * PANEL, dtype=torch.float32)
    out = base.new_empty(base.shape)
    shared = {
        "SOURCES": sources,
        "BLOCKS": blocks,
        "SPLITS": splits,
        "PANEL": PANEL,
        "ROWS": _ROWS,
        "STEP": _STEP,
    }
    row_tiles, span = ceil_div(tokens, _ROWS), ceil_div(depth, splits * _STEP) * _STEP
    _lora_shrink_kernel[(row_tiles, sources * blocks, splits)](
        x, slots, ranks, down, narrow, tokens, x.stride(0), depth, span, **shared
    )
    padded = [*widths, *[0] * (MAX_SOURCES - sources)]
    _lora_expand_kernel[(row_tiles, sum(ceil_div(width, _STEP) for width in widths))](
        base, slots, ranks, up, narrow, out, tokens, base.stride(0), *padded, up.shape[1], **shared
    )
    return out
