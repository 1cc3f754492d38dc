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
from model_executor.kernels.triton.scaled_int8 import scale_address

BLOCK = tl.constexpr(quantized.BLOCK)
STORED_BLOCK = tl.constexpr(quantized.BLOCK + quantized.SCALE_BYTES)
BYTE_SIGNS = tl.constexpr(0x80808080 - 2**32)
# The bits of the fp32 2^23, whose lowest then count ones. Integer conversion would be slower than memory.
TWO_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def _columns(packed, matrix, features, LENGTH: tl.constexpr, PANELS: tl.constexpr, WIDTH: tl.constexpr):
    """Where each feature begins in a stack of packed matrices. Its LENGTH entries lie WIDTH apart."""
    return packed + (matrix.to(tl.int64) * PANELS + features // WIDTH) * (LENGTH * WIDTH) + features % WIDTH


@triton.jit
def _input(words, scales, INDEX: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """One input of each word: its code if DTYPE is int8, else its weight."""
    field = (words >> (INDEX % 4 * 8 + INDEX // 4 * 4)) & ((1 << BITS) - 1)
    if DTYPE.is_int():
        value = field - (1 << (BITS - 1))
    else:
        code = (field | TWO_TO_23).to(tl.float32, bitcast=True) - (2.0**23 + (1 << (BITS - 1)))
        value = code * scales
    return value.to(DTYPE)


@triton.jit
def _four_inputs(
    words, scales, FIRST: tl.constexpr, APART: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr
):
    a = _input(words, scales, FIRST, BITS, DTYPE)
    b = _input(words, scales, FIRST + APART, BITS, DTYPE)
    c = _input(words, scales, FIRST + 2 * APART, BITS, DTYPE)
    d = _input(words, scales, FIRST + 3 * APART, BITS, DTYPE)
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def _unpack(words, scales, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """From [features, words] to [features, inputs]. Interleaving keeps a word's inputs in its thread."""
    if BITS == 8:
        inputs = _four_inputs(words ^ BYTE_SIGNS, scales, 0, 1, BITS, DTYPE)
    else:
        even = _four_inputs(words, scales, 0, 2, BITS, DTYPE)
        inputs = tl.interleave(even, _four_inputs(words, scales, 1, 2, BITS, DTYPE))
    return inputs


@triton.jit
def _multiply(
    row_starts,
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
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
):
    """The fp32 sums over the inputs start:end, which begin at a multiple of STEP."""
    dtype: tl.constexpr = row_starts.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK * BLOCK // PER_WORD
    # A run of inputs that no group's edge cuts: GROUP's largest factor that is a power of two.
    SPAN: tl.constexpr = min(GROUP & -GROUP, STEP)
    FEATURES: tl.constexpr = features.shape[0]
    word_columns = _columns(weight, matrix, features, WORDS, PANELS, WIDTH)[:, None]
    scale_columns = _columns(scales, matrix, features, (DEPTH + GROUP - 1) // GROUP, PANELS, WIDTH)[:, None]
    stored = (features < PANELS * WIDTH)[:, None]
    steps = tl.arange(0, STEP)[:, None]
    sums = tl.zeros([FEATURES, row_starts.shape[0]], tl.float32)
    for first in range(start, end, STEP):
        indices = first // PER_WORD + tl.arange(0, STEP // PER_WORD)[None, :]
        words = tl.load(word_columns + indices * WIDTH, stored & (indices < WORDS), 0)
        spans = first + tl.arange(0, STEP // SPAN)[None, :] * SPAN
        factors = tl.load(scale_columns + spans // GROUP * WIDTH, stored & (spans < DEPTH), 0.0).to(
            tl.float32
        )
        if dtype.is_int():  # a step is one block
            blocks = row_starts[None, :] + first // BLOCK * STORED_BLOCK
            codes = tl.load(blocks + steps, rows_inside[None, :], 0)
            products = tl.dot(_unpack(words, None, BITS, dtype), codes, out_dtype=tl.int32).to(tl.float32)
            sums += products * factors * tl.load(scale_address(blocks, BLOCK), rows_inside[None, :], 0.0)
        else:
            inside = rows_inside[None, :] & (first + steps < DEPTH)
            inputs = tl.load(row_starts[None, :] + first + steps, inside, 0.0)
            if input_scales is not None:
                by_input = tl.load(input_scales + matrix * DEPTH + first + steps, first + steps < DEPTH, 0.0)
                inputs = (inputs.to(tl.float32) * by_input).to(dtype)
            by_word = tl.broadcast_to(factors[:, :, None], [FEATURES, STEP // SPAN, SPAN // PER_WORD])
            weights = _unpack(words, tl.reshape(by_word, words.shape), BITS, dtype)
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens"])
def quantized_linear_kernel(
    x,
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
    BITS: tl.constexpr,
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
    sums = _multiply(
        x + rows * token_stride, rows < tokens, weight, scales, input_scales, part, features, start, end,
        DEPTH, PANELS, WIDTH, BITS, GROUP, STEP,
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
    BITS: tl.constexpr,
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
        rows,
        listed,
        weight,
        scales,
        None,
        matrix,
        features,
        0,
        DEPTH,
        DEPTH,
        PANELS,
        WIDTH,
        BITS,
        GROUP,
        STEP,
    )
    if GATED:
        sums = activate(sums, ACTIVATION) * _multiply(
            rows, listed, weight, scales, None, matrix + 1, features, 0, DEPTH,
            DEPTH, PANELS, WIDTH, BITS, GROUP, STEP,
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
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
):
    PER_WORD: tl.constexpr = 32 // BITS
    token = tl.program_id(0).to(tl.int64)
    feature = tl.load(features + token)
    panel, column = feature // WIDTH, feature % WIDTH
    indices = tl.program_id(1) * (TILE // PER_WORD) + tl.arange(0, TILE // PER_WORD)[None, :]
    inside = indices * PER_WORD < DEPTH
    words = tl.load(weight + (panel * WORDS + indices) * WIDTH + column, inside, 0)
    groups = panel * tl.cdiv(DEPTH, GROUP) + indices * PER_WORD // GROUP
    factors = tl.load(scales + groups * WIDTH + column, inside, 0.0).to(tl.float32)
    inputs = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    tl.store(out + token * DEPTH + inputs, _unpack(words, factors, BITS, tl.float32), inputs < DEPTH)
