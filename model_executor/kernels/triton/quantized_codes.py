# mypy: allow-untyped-defs
"""Loads and decodes quantized weights on the device. CODING is the number of a `Coding`."""

import triton
import triton.language as tl

from compilation.ops import quantized
from model_executor.kernels.triton.scaled_int8 import from_fp8_bits

BLOCK, NEST = tl.constexpr(quantized.BLOCK), tl.constexpr(quantized.NEST)
# The bits of the fp32 2^23, whose lowest then count ones. Integer conversion would be slower than memory.
TWO_TO_23 = tl.constexpr(0x4B000000)
BYTE_SIGNS = tl.constexpr(0x80808080 - 2**32)
LINEAR, NORMAL, E2M1, E4M3 = (
    tl.constexpr(quantized.LEVELS.index(name)) for name in ("linear", "normal", "e2m1", "e4m3")
)
MINIMUM, ZERO, EXPONENT, NESTED, NESTED_MINIMUM = (
    tl.constexpr(quantized.SCALINGS.index(name))
    for name in ("minimum", "zero", "exponent", "nested", "nested_minimum")
)
# Each table's levels as the bytes of one number.
NORMAL_TABLE, E2M1_TABLE = (
    tl.constexpr(int.from_bytes(bytes(level & 255 for level in quantized.TABLES[name]), "little"))
    for name in ("normal", "e2m1")
)


@triton.constexpr_function
def _levels(coding):
    return coding >> 5 & 7


@triton.constexpr_function
def _scaling(coding):
    return coding >> 8 & 7


@triton.constexpr_function
def has_offsets(coding):
    return _scaling(coding) in (MINIMUM.value, ZERO.value, NESTED_MINIMUM.value)


@triton.constexpr_function
def _table_word(coding, index):
    """Four levels of its table, as an int32."""
    table = NORMAL_TABLE.value if _levels(coding) == NORMAL.value else E2M1_TABLE.value
    return ((table >> 32 * index) + 2**31) % 2**32 - 2**31


@triton.jit
def load_words(
    columns, stored, first, DEPTH: tl.constexpr, WIDTH: tl.constexpr, CODING: tl.constexpr, STEP: tl.constexpr
):
    """[features, words] for STEP inputs. A word has eight 4-bit codes, or four longer ones, a byte each."""
    BITS: tl.constexpr = CODING & 31
    PER_WORD: tl.constexpr = 8 if BITS == 4 else 4
    indices = first // PER_WORD + tl.arange(0, STEP // PER_WORD)[None, :]
    inside = stored & (indices * PER_WORD < DEPTH)
    if BITS == 4 or BITS == 8:
        words = tl.load(columns + indices * WIDTH, inside, 0)
    elif BITS == 5:
        blocks, quad = columns + indices // 8 * (BITS * WIDTH), indices % 8
        own = tl.load(blocks + quad % 5 * WIDTH, inside, 0)
        fourth = tl.load(blocks + 3 * WIDTH, inside & (quad >= 5), 0)
        fifth = tl.load(blocks + 4 * WIDTH, inside & (quad >= 5), 0)
        last = ((fourth >> 4) & 0x08080808) | ((fifth >> 3) & 0x10101010)
        high = tl.where(quad == 7, last, (tl.where(quad == 5, fourth, fifth) >> 2) & 0x18181818)
        words = tl.where(quad < 5, own, ((own >> 5) & 0x07070707) | high)
    else:
        blocks, quad = columns + indices // 8 * (BITS * WIDTH), indices % 8
        low = tl.load(blocks + quad // 2 * WIDTH, inside, 0) >> (quad % 2 * 4)
        high = tl.load(blocks + (4 + quad // 4) * WIDTH, inside, 0) >> (quad % 4 * 2)
        words = (low & 0x0F0F0F0F) | ((high & 0x03030303) << 4)
    return words


@triton.jit
def load_factors(columns, inside, inputs, WIDTH: tl.constexpr, CODING: tl.constexpr, GROUP: tl.constexpr):
    """In fp32, the scale for each of `inputs`, and the weight of the code 0 if the coding has offsets."""
    HALF_RANGE: tl.constexpr = 1 << ((CODING & 31) - 1)
    OFFSETS: tl.constexpr = has_offsets(CODING)
    if _scaling(CODING) >= NESTED:
        ENTRIES: tl.constexpr = (2 if OFFSETS else 1) * (1 + NEST // GROUP // 2)
        nests = columns + inputs // NEST * (ENTRIES * WIDTH)
        byte = (inputs - inputs // NEST * NEST) // GROUP * (2 if OFFSETS else 1)
        pairs = tl.load(nests + ((2 if OFFSETS else 1) + byte // 2) * WIDTH, inside, 0).to(tl.int32)
        factors = tl.load(nests, inside, 0).to(tl.float16, bitcast=True).to(tl.float32)
        scales = factors * ((pairs << (24 - byte % 2 * 8)) >> 24).to(tl.float32)
        offsets = scales
        if OFFSETS:
            factors = tl.load(nests + WIDTH, inside, 0).to(tl.float16, bitcast=True).to(tl.float32)
            offsets = scales * HALF_RANGE - factors * (pairs >> 8).to(tl.float32)
    elif _scaling(CODING) == EXPONENT:
        exponents = tl.load(columns + inputs // GROUP * WIDTH, inside, 0).to(tl.int32)
        scales = (exponents << 23).to(tl.float32, bitcast=True) * 0.5
        offsets = scales
    else:
        groups = columns + inputs // GROUP * ((2 if OFFSETS else 1) * WIDTH)
        scales = tl.load(groups, inside, 0.0).to(tl.float32)
        offsets = scales
        if OFFSETS:
            others = tl.load(groups + WIDTH, inside, 0.0).to(tl.float32)
            offsets = scales * HALF_RANGE + others if _scaling(CODING) == MINIMUM else -others * scales
    return scales, offsets


@triton.jit
def _input(words, scales, offsets, INDEX: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr):
    """One input of each word: its level if DTYPE is int8, or its bits if it is FP8; else its weight."""
    BITS: tl.constexpr = CODING & 31
    if BITS == 8 and _levels(CODING) == LINEAR:
        words = words ^ BYTE_SIGNS
    field = (words >> (INDEX % 4 * 8 + INDEX // 4 * 4)) & ((1 << BITS) - 1)
    if _levels(CODING) == E4M3:
        value = field if DTYPE.is_int() else from_fp8_bits(field)
    elif _levels(CODING) != LINEAR:
        lower = tl.where(field < 4, _table_word(CODING, 0), _table_word(CODING, 1))
        upper = tl.where(field < 12, _table_word(CODING, 2), _table_word(CODING, 3))
        value = (tl.where(field < 8, lower, upper) << (24 - (field & 3) * 8)) >> 24
    elif DTYPE.is_int():
        value = field - (1 << (BITS - 1))
    else:
        value = (field | TWO_TO_23).to(tl.float32, bitcast=True) - (2.0**23 + (1 << (BITS - 1)))
    if not DTYPE.is_int():
        value = value * scales + offsets if has_offsets(CODING) else value * scales
    return value.to(DTYPE)


@triton.jit
def _four_inputs(
    words,
    scales,
    offsets,
    FIRST: tl.constexpr,
    APART: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
):
    a = _input(words, scales, offsets, FIRST, CODING, DTYPE)
    b = _input(words, scales, offsets, FIRST + APART, CODING, DTYPE)
    c = _input(words, scales, offsets, FIRST + 2 * APART, CODING, DTYPE)
    d = _input(words, scales, offsets, FIRST + 3 * APART, CODING, DTYPE)
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def unpack(words, scales, offsets, CODING: tl.constexpr, DTYPE: tl.constexpr):
    """From [features, words] to [features, inputs]. Interleaving keeps a word's inputs in its thread."""
    if CODING & 31 == 4:
        even = _four_inputs(words, scales, offsets, 0, 2, CODING, DTYPE)
        inputs = tl.interleave(even, _four_inputs(words, scales, offsets, 1, 2, CODING, DTYPE))
    else:
        inputs = _four_inputs(words, scales, offsets, 0, 1, CODING, DTYPE)
    return inputs
