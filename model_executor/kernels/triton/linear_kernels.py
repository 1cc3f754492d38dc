# mypy: allow-untyped-defs
"""The matmul of a few rows, with the norm before it and the activation and residual after it.

A program takes some output features, and reads their weights once. One row is multiplied in fp32 without
tensor cores, and more are padded to the 16 rows that those take.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from model_executor.kernels.triton.activation import activate


@triton.jit
def _load_step(starts, exists, first, DEPTH: tl.constexpr, STEP: tl.constexpr):
    """STEP inputs of the rows that begin at the column `starts`, with zeros past the end."""
    inputs = first + tl.arange(0, STEP)[None, :]
    return tl.load(starts + inputs, exists if DEPTH % STEP == 0 else exists & (inputs < DEPTH), 0.0)


@triton.jit
def _mean_of_power(starts, exists, center, POWER: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr):
    total = tl.zeros([starts.shape[0], STEP], tl.float32)
    for first in range(0, DEPTH, STEP):
        terms = _load_step(starts, exists, first, DEPTH, STEP).to(tl.float32) - center
        terms = tl.where(first + tl.arange(0, STEP)[None, :] < DEPTH, terms, 0.0)
        total += terms * terms if POWER == 2 else terms
    return tl.sum(total, axis=1)[:, None] / DEPTH


@triton.jit
def _normalized(rows, mean, factor, norm, norm_bias, first, DEPTH: tl.constexpr):
    inputs = first + tl.arange(0, rows.shape[1])[None, :]
    if mean is not None:
        rows = tl.where(inputs < DEPTH, rows.to(tl.float32) - mean, 0.0)
    if factor is not None:
        rows = rows.to(tl.float32) * factor
    if norm is not None:
        rows = rows.to(tl.float32) * tl.load(norm + inputs, inputs < DEPTH, 0.0).to(tl.float32)
    if norm_bias is not None:
        rows += tl.load(norm_bias + inputs, inputs < DEPTH, 0.0).to(tl.float32)
    return rows


@triton.jit
def _add_products(sums, rows, weights):
    """For one row, `sums` keeps each input's products apart, so that no step has to cross threads."""
    if rows.shape[0] == 1:
        sums += weights.to(tl.float32) * rows.to(tl.float32)
    else:
        sums = tl.dot(rows.to(weights.dtype), tl.trans(weights), sums, input_precision="ieee")
    return sums


@triton.jit
def _finished(sums, factor, bias, features, exists, ROWS: tl.constexpr):
    if ROWS == 1:
        sums = tl.sum(sums, axis=1)[None, :]
    sums *= factor
    if bias is not None:
        sums += tl.load(bias + features, exists, 0.0).to(tl.float32)[None, :]
    return sums


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    x,
    weight,
    bias,
    norm,
    norm_bias,
    residual,
    out,
    x_stride,
    residual_stride,
    tokens,
    eps,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    CENTERED: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """FEATURES are those of `out`. A gated weight has as many again, for the up projection."""
    # RMSNorm scales a whole row, so that can wait for the sums. Only float16 operands could overflow then.
    IS_RMS: tl.constexpr = norm is not None and not CENTERED
    SCALES_LAST: tl.constexpr = IS_RMS and (ROWS == 1 or x.dtype.element_ty != tl.float16)
    features = tl.program_id(0) * TILE + tl.arange(0, TILE)
    exists = features < FEATURES
    gate_starts = weight + features.to(tl.int64)[:, None] * DEPTH
    up_starts = weight + (features.to(tl.int64) + FEATURES)[:, None] * DEPTH
    gates = _load_step(gate_starts, exists[:, None], 0, DEPTH, STEP)
    if GATED:
        ups = _load_step(up_starts, exists[:, None], 0, DEPTH, STEP)
    if DEPENDENT:  # Up to here the kernel before may still be running, so only weights were read.
        gdc_wait()
        gdc_launch_dependents()

    token = tl.arange(0, ROWS)[:, None]
    row_starts, is_row = x + token * x_stride, token < tokens
    mean, factor = None, None
    if CENTERED:
        mean = _mean_of_power(row_starts, is_row, 0.0, 1, DEPTH, 4096 // ROWS)
        factor = tl.rsqrt(_mean_of_power(row_starts, is_row, mean, 2, DEPTH, 4096 // ROWS) + eps)
    elif IS_RMS and not SCALES_LAST:
        factor = tl.rsqrt(_mean_of_power(row_starts, is_row, 0.0, 2, DEPTH, 4096 // ROWS) + eps)

    zeros = tl.zeros([TILE, STEP] if ROWS == 1 else [ROWS, TILE], tl.float32)
    rows = _load_step(row_starts, is_row, 0, DEPTH, STEP)
    if SCALES_LAST:
        squares = rows.to(tl.float32) * rows.to(tl.float32)
    first_rows = _normalized(rows, mean, factor, norm, norm_bias, 0, DEPTH)
    gate_sums = _add_products(zeros, first_rows, gates)
    if GATED:
        up_sums = _add_products(zeros, first_rows, ups)
    for first in tl.range(STEP, DEPTH, STEP, num_stages=STAGES):
        raw = _load_step(row_starts, is_row, first, DEPTH, STEP)
        if SCALES_LAST:
            squares += raw.to(tl.float32) * raw.to(tl.float32)
        ready = _normalized(raw, mean, factor, norm, norm_bias, first, DEPTH)
        gate_sums = _add_products(
            gate_sums, ready, _load_step(gate_starts, exists[:, None], first, DEPTH, STEP)
        )
        if GATED:
            up_sums = _add_products(
                up_sums, ready, _load_step(up_starts, exists[:, None], first, DEPTH, STEP)
            )

    last_factor = tl.rsqrt(tl.sum(squares, axis=1) / DEPTH + eps)[:, None] if SCALES_LAST else 1.0
    result = _finished(gate_sums, last_factor, bias, features, exists, ROWS)
    if ACTIVATION != "":
        result = activate(result, ACTIVATION)
    if GATED:
        result *= _finished(up_sums, last_factor, bias, features + FEATURES, exists, ROWS)
    inside = is_row & exists[None, :]
    if residual is not None:
        result += tl.load(residual + token * residual_stride + features[None, :], inside, 0.0).to(tl.float32)
    tl.store(out + token * FEATURES + features[None, :], result, inside)
