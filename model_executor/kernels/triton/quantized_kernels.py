# mypy: allow-untyped-defs
"""Matmuls over quantized weights, on the device. `quantized.py` chooses the tiles and launches these.

Products are computed transposed, as [features, rows]. Tensor cores take their left operand from registers,
where the weights are unpacked, and a few rows then waste little of a tile.
"""

import triton
import triton.language as tl

from compilation.ops import quantized
from model_executor.kernels.triton.activation import activate
from model_executor.kernels.triton.moe import find_choices
from model_executor.kernels.triton.quantized_codes import BLOCK, has_offsets, load_factors, load_words, unpack
from model_executor.kernels.triton.scaled_int8 import scale_address

STORED_BLOCK = tl.constexpr(quantized.BLOCK + quantized.SCALE_BYTES)


@triton.jit
def _columns(packed, matrix, features, LENGTH: tl.constexpr, PANELS: tl.constexpr, WIDTH: tl.constexpr):
    """Where each feature begins in a stack of packed matrices. Its LENGTH entries lie WIDTH apart."""
    return packed + (matrix.to(tl.int64) * PANELS + features // WIDTH) * (LENGTH * WIDTH) + features % WIDTH


@triton.jit
def _multiply(
    row_starts,
    row_scales,
    rows_inside,
    weight,
    scales,
    input_scales,
    matrix,
    features,
    start,
    end,
    DEPTH: tl.constexpr,
    PANELS: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    SCALES: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
):
    """The fp32 sums over the inputs start:end, from a multiple of STEP. Only FP8 rows have `row_scales`."""
    dtype: tl.constexpr = row_starts.dtype.element_ty
    # A run of inputs that no group's edge cuts: GROUP's largest factor that is a power of two.
    SPAN: tl.constexpr = min(GROUP & -GROUP, STEP)
    word_columns = _columns(weight, matrix, features, WORDS, PANELS, WIDTH)[:, None]
    scale_columns = _columns(scales, matrix, features, SCALES, PANELS, WIDTH)[:, None]
    stored = (features < PANELS * WIDTH)[:, None]
    steps = tl.arange(0, STEP)[:, None]
    sums = tl.zeros([features.shape[0], row_starts.shape[0]], tl.float32)
    for first in range(start, end, STEP):
        words = load_words(word_columns, stored, first, DEPTH, WIDTH, CODING, STEP)
        if row_scales is not None:  # a step is one block of the rows, and within one group
            factors, _ = load_factors(scale_columns, stored, first, WIDTH, CODING, GROUP)
            codes = tl.load(row_starts[None, :] + first + steps, rows_inside[None, :], 0)
            weights = unpack(words, None, None, CODING, tl.int8).to(tl.float8e4nv, bitcast=True)
            products = tl.dot(weights, codes.to(tl.float8e4nv, bitcast=True))
            sums += products * factors * tl.load(row_scales + first // STEP, rows_inside, 0.0)[None, :]
        elif dtype.is_int():  # a step is one block
            blocks = row_starts[None, :] + first // BLOCK * STORED_BLOCK
            codes = tl.load(blocks + steps, rows_inside[None, :], 0)
            levels = unpack(words, None, None, CODING, dtype)
            factors, offsets = load_factors(scale_columns, stored, first, WIDTH, CODING, GROUP)
            products = tl.dot(levels, codes, out_dtype=tl.int32).to(tl.float32) * factors
            if GROUP < BLOCK:  # the second half has a scale of its own
                others, _ = load_factors(scale_columns, stored, first + GROUP, WIDTH, CODING, GROUP)
                second = tl.where(steps < GROUP, 0, codes).to(tl.int8)
                products += tl.dot(levels, second, out_dtype=tl.int32).to(tl.float32) * (others - factors)
            if has_offsets(CODING):
                products += offsets * tl.sum(codes.to(tl.float32), axis=0)[None, :]
            sums += products * tl.load(scale_address(blocks, BLOCK), rows_inside[None, :], 0.0)
        else:
            inside = rows_inside[None, :] & (first + steps < DEPTH)
            inputs = tl.load(row_starts[None, :] + first + steps, inside, 0.0)
            if input_scales is not None:
                by_input = tl.load(input_scales + matrix * DEPTH + first + steps, first + steps < DEPTH, 0.0)
                inputs = (inputs.to(tl.float32) * by_input).to(dtype)
            spans = first + tl.arange(0, STEP // SPAN)[None, :] * SPAN
            factors, offsets = load_factors(
                scale_columns, stored & (spans < DEPTH), spans, WIDTH, CODING, GROUP
            )
            weights = unpack(words, _by_word(factors, words), _by_word(offsets, words), CODING, dtype)
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    return sums


@triton.jit
def _by_word(by_span, words):
    spread = tl.broadcast_to(
        by_span[:, :, None], [words.shape[0], by_span.shape[1], words.shape[1] // by_span.shape[1]]
    )
    return tl.reshape(spread, words.shape)


@triton.jit(do_not_specialize=["tokens"])
def quantized_linear_kernel(
    x,
    row_scales,
    weight,
    scales,
    input_scales,
    bias,
    out,
    partials,
    token_stride,
    tokens,
    PARTS: tl.constexpr,
    PART_FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    PANELS: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    SCALES: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """The grid is (tiles, parts, splits). One split writes `out`; more write partials to be summed."""
    # Neighbouring programs share their weights, which then stay in the L2 cache.
    row_tiles = tl.cdiv(tokens, ROWS)
    rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    features = tl.program_id(0) // row_tiles * FEATURES + tl.arange(0, FEATURES)
    part, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(DEPTH, splits * STEP) * STEP
    start, end = split * share, tl.minimum((split + 1) * share, DEPTH)
    if row_scales is not None:
        row_scales += rows * tl.cdiv(DEPTH, STEP)
    sums = _multiply(
        x + rows * token_stride, row_scales, rows < tokens, weight, scales, input_scales, part, features,
        start, end, DEPTH, PANELS, WIDTH, WORDS, SCALES, CODING, GROUP, STEP,
    )  # fmt: skip

    outputs = (part * PART_FEATURES + features)[:, None]
    exists = (features < PART_FEATURES)[:, None]
    if bias is not None:
        sums += tl.load(bias + outputs, exists & (split == 0), 0.0).to(tl.float32)
    offsets = (split * tokens + rows)[None, :] * (PARTS * PART_FEATURES) + outputs
    if splits == 1:
        tl.store(out + offsets, sums, exists & (rows < tokens)[None, :])
    else:
        tl.store(partials + offsets, sums, exists & (rows < tokens)[None, :])


@triton.jit(do_not_specialize=["count", "splits"])
def sum_splits_kernel(partials, out, count, splits, MAX_SPLITS: tl.constexpr, TILE: tl.constexpr):
    """Unlike atomic additions, gives the same result in every run."""
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    parts = tl.load(partials + split * count + offsets[None, :], (split < splits) & (offsets < count), 0.0)
    tl.store(out + offsets, tl.sum(parts, axis=0), offsets < count)


@triton.jit
def quantized_expert_kernel(
    x,
    weight,
    scales,
    out,
    counts,
    lists,
    choice_weights,
    row_stride,
    EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PART_FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    PANELS: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    SCALES: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Writes a row for each choice. An ACTIVATION gates it; else any `choice_weights` scale it."""
    GATED: tl.constexpr = ACTIVATION is not None
    feature_tiles = tl.cdiv(PART_FEATURES, FEATURES)
    features = tl.program_id(0) % feature_tiles * FEATURES + tl.arange(0, FEATURES)
    tile = tl.program_id(0) // feature_tiles
    expert, choices, listed = find_choices(tile, counts, lists, EXPERTS, TILE_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    rows = x + choices // CHOICES_PER_ROW * row_stride
    matrix = 2 * expert if GATED else expert
    sums = _multiply(
        rows, None, listed, weight, scales, None, matrix, features, 0, DEPTH,
        DEPTH, PANELS, WIDTH, WORDS, SCALES, CODING, GROUP, STEP,
    )  # fmt: skip
    if GATED:
        sums = activate(sums, ACTIVATION) * _multiply(
            rows, None, listed, weight, scales, None, matrix + 1, features, 0, DEPTH,
            DEPTH, PANELS, WIDTH, WORDS, SCALES, CODING, GROUP, STEP,
        )  # fmt: skip
    elif choice_weights is not None:
        sums *= tl.load(choice_weights + choices, listed, 0.0)[None, :]
    inside = (features < PART_FEATURES)[:, None] & listed[None, :]
    tl.store(out + choices[None, :] * PART_FEATURES + features[:, None], sums, inside)


# The ids may be a slice of one buffer, aligned differently at each batch size.
@triton.jit(do_not_specialize=["features"])
def quantized_rows_kernel(
    weight,
    scales,
    features,
    out,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    SCALES: tl.constexpr,
    WIDTH: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
):
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    feature = tl.load(features + token)
    panel, column = feature // WIDTH, feature % WIDTH
    words = load_words(weight + panel * WORDS * WIDTH + column, True, first, DEPTH, WIDTH, CODING, TILE)
    starts = first + tl.arange(0, words.shape[1])[None, :] * (TILE // words.shape[1])
    factors, offsets = load_factors(
        scales + panel * SCALES * WIDTH + column, starts < DEPTH, starts, WIDTH, CODING, GROUP
    )
    inputs = first + tl.arange(0, TILE)[None, :]
    tl.store(
        out + token * DEPTH + inputs, unpack(words, factors, offsets, CODING, tl.float32), inputs < DEPTH
    )
