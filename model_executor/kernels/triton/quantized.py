"""Launches the ops over quantized weights. Grids follow from shapes alone, as a CUDA graph needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.quantized import BLOCK, FP8_BLOCK, Coding
from model_executor.kernels.triton.layout import ELEMENTS_PER_PROGRAM, ceil_div, count_processors, has_wgmma
from model_executor.kernels.triton.moe import Routing, route
from model_executor.kernels.triton.quantized_kernels import (
    quantized_expert_kernel,
    quantized_linear_kernel,
    quantized_rows_kernel,
    sum_splits_kernel,
)
from model_executor.kernels.triton.scaled_int8 import round_to_fp8

# Up to here a step waits for its weights, not for arithmetic.
FEW_TOKENS = 48
MAX_SPLITS = 16
# A split with fewer steps than this never fills its pipeline of loads.
MIN_STEPS_PER_SPLIT = 2


class Tiling(NamedTuple):
    rows: int
    features: int
    step: int
    warps: int
    stages: int
    # The inputs are split as long as the grid stays within this many programs for each multiprocessor.
    programs_per_processor: int


def _tiling(x: Tensor, bits: int, few: bool, experts: bool = False) -> Tiling:
    tiling = _pipelined_tiling(x.dtype, few, experts)
    if Coding.of(bits).bits in (5, 6):  # A word is gathered from several loads, and each takes shared memory.
        tiling = tiling._replace(stages=tiling.stages - 1)
    # In a pipelined loop, Triton unpacks the next weights into registers that a wgmma may still be reading.
    return tiling._replace(stages=1) if x.element_size() == 2 and has_wgmma(x.device) else tiling


def _pipelined_tiling(dtype: torch.dtype, few: bool, experts: bool) -> Tiling:
    """Two for each type, so that no batch size needs a compile of its own."""
    if dtype == torch.float32:  # exact fp32 products bypass the tensor cores, and need far more registers
        return Tiling(16 if few else 32, features=32, step=BLOCK, warps=4, stages=3, programs_per_processor=4)
    if dtype == torch.int8:  # each block has scales of its own
        return Tiling(16 if few else 64, features=64, step=BLOCK, warps=4, stages=5, programs_per_processor=4)
    if dtype == torch.uint8:  # FP8
        return Tiling(
            16 if few else 128, 64, FP8_BLOCK, warps=4, stages=3, programs_per_processor=4 if few else 2
        )
    if few:
        return Tiling(rows=16, features=64, step=128, warps=4, stages=4, programs_per_processor=4)
    if experts:  # each sees only some of the rows
        return Tiling(rows=64, features=64, step=64, warps=4, stages=3, programs_per_processor=2)
    return Tiling(rows=128, features=128, step=64, warps=8, stages=3, programs_per_processor=1)


def _constants(
    tiling: Tiling, weight: Tensor, scales: Tensor, features: int, depth: int, bits: int, group: int
) -> dict[str, Any]:
    _require_contiguous(weight, scales)
    return {
        "PART_FEATURES": features,
        "DEPTH": depth,
        "PANELS": weight.shape[-3],
        "WIDTH": weight.shape[-1],
        "WORDS": weight.shape[-2],
        "SCALES": scales.shape[-2],
        "CODING": Coding.of(bits)._replace(fp8_rows=False).number,
        "GROUP": group,
        "STEP": tiling.step,
        "ROWS": tiling.rows,
        "FEATURES": tiling.features,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def _require_contiguous(weight: Tensor, scales: Tensor) -> None:
    if not (weight.is_contiguous() and scales.is_contiguous()):
        raise ValueError("the Triton kernels need contiguous quantized weights and scales")


@register_kernel("quantized_linear", "triton")
def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    part_features: int,
    bits: int,
    group: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    tokens, parts = x.shape[0], weight.shape[0]
    depth, dtype = (x.shape[1] * BLOCK, torch.float32) if x.dtype == torch.int8 else (x.shape[1], x.dtype)
    row_scales = None
    if Coding.of(bits).fp8_rows:
        if group % FP8_BLOCK and group < depth:
            raise ValueError(f"FP8 rows need weights whose groups are a multiple of {FP8_BLOCK}, not {group}")
        x, row_scales = round_to_fp8(x)
    tiling = _tiling(x, bits, few=tokens <= FEW_TOKENS)
    tiles = ceil_div(tokens, tiling.rows) * ceil_div(part_features, tiling.features)
    room = count_processors(x.device) * tiling.programs_per_processor // max(tiles * parts, 1)
    steps = ceil_div(depth, tiling.step)
    steps_per_split = max(ceil_div(steps, min(max(room, 1), MAX_SPLITS)), MIN_STEPS_PER_SPLIT)
    splits = ceil_div(steps, steps_per_split)

    out = x.new_empty(tokens, parts * part_features, dtype=dtype)
    partials = x.new_empty(splits if splits > 1 else 0, out.numel(), dtype=torch.float32)
    constants = _constants(tiling, weight, scales, part_features, depth, bits, group)
    quantized_linear_kernel[tiles, parts, splits](
        x,
        row_scales,
        weight,
        scales,
        input_scales,
        bias,
        out,
        partials,
        x.stride(0),
        tokens,
        PARTS=parts,
        **constants,
    )
    if splits > 1:
        tile = 4 * ELEMENTS_PER_PROGRAM // MAX_SPLITS
        sum_splits_kernel[(ceil_div(out.numel(), tile),)](
            partials, out, out.numel(), splits, MAX_SPLITS=MAX_SPLITS, TILE=tile
        )
    return out


@register_kernel("quantized_rows", "triton")
def quantized_rows(
    weight: Tensor, scales: Tensor, features: Tensor, depth: int, bits: int, group: int
) -> Tensor:
    _require_contiguous(weight, scales)
    out = weight.new_empty(len(features), depth, dtype=torch.float32)
    quantized_rows_kernel[len(features), ceil_div(depth, ELEMENTS_PER_PROGRAM)](
        weight,
        scales,
        features,
        out,
        DEPTH=depth,
        WORDS=weight.shape[2],
        SCALES=scales.shape[2],
        WIDTH=weight.shape[3],
        CODING=bits,
        GROUP=group,
        TILE=ELEMENTS_PER_PROGRAM,
    )
    return out


def require_unrounded(quantize: bool) -> None:
    if quantize:
        raise ValueError("the Triton kernels do not round the rows of experts")


def quantized_grouped_matmul(
    x: Tensor,
    routing: Routing,
    weight: Tensor,
    scales: Tensor,
    features: int,
    bits: int,
    group: int,
    activation: str | None = None,
) -> Tensor:
    tiling = _tiling(x, bits, few=routing.tokens <= FEW_TOKENS, experts=True)
    out = x.new_empty(routing.choices, features)
    constants = _constants(tiling, weight, scales, features, x.shape[1], bits, group)
    quantized_expert_kernel[(routing.count_row_tiles(tiling.rows) * ceil_div(features, tiling.features),)](
        x, weight, scales, out, ACTIVATION=activation, **routing.arguments(x), **constants
    )
    return out


@register_kernel("quantized_experts", "triton")
def quantized_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    inner: int,
    bits: int,
    group: int,
    top_k: int,
    renormalize: bool,
    activation: str,
    down_bits: int = 0,
    down_group: int = 0,
    quantize: bool = False,
) -> Tensor:
    require_unrounded(quantize)
    tokens, hidden = x.shape
    routing = route(router_logits, top_k, renormalize)
    activated = quantized_grouped_matmul(x, routing, gate_up, gate_up_scales, inner, bits, group, activation)
    results = quantized_grouped_matmul(
        activated, routing, down, down_scales, hidden, down_bits or bits, down_group or group
    )
    return results.view(tokens, top_k, hidden).sum(1)
