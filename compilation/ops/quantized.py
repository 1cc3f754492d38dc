"""How quantized weights, activations and cache entries are laid out.

A weight is a signed code, which stands for a level, times the scale of its group of inputs. A feature's codes
are padded with zeros to whole blocks of inputs, and a block takes as many int32 words as a code has bits.
Bytes are numbered from the lowest, and a *quad* is four inputs in a row.

- With 8 bits, word q holds quad q.
- Shorter codes are made positive by adding half their range. Byte b of a word belongs to input b of quads.
- With 4 bits, word w has quad 2w in the low half of its bytes, and quad 2w + 1 in the high half.
- With 6 bits, words 0 to 3 have the low four bits in that way. Word 4 has the other two of quads 0 to 3,
  from its lowest bits up, and word 5 those of quads 4 to 7.
- With 5 bits, word w has quad w in the low five bits of its bytes, which takes the least work to unpack.
  Above those, words 0 to 2 have the low three bits of quads 5 to 7. Word 3 has the other two of quad 5 and
  then bit 3 of quad 7, and word 4 the other two of quad 6 and then bit 4 of quad 7.

The words and the scales are packed into panels as any matrix is (see `packing`).
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.bfloat import BFLOAT_BITS, unpack_bfloat
from compilation.ops.packing import unpack_weight

# Inputs that share an activation's scale.
BLOCK = 32
# Inputs whose nested scales share a float16 factor.
NEST = 256
# Inputs that share a scale where activations are rounded to FP8.
FP8_BLOCK = 128
FP8_LARGEST = 448.0
SCALE_BYTES = 4
_EACH_BYTE = 0x01010101

# What a code stands for: itself, an entry of a table, or the FP8 number with its bits.
LEVELS = ("linear", "normal", "e2m1", "e4m3")
# From the lowest code up. The first is spaced for a bell curve, and the second is twice FP4's values.
TABLES = {
    "normal": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e2m1": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}
# What a feature stores for each group of inputs, which is a multiple of a block:
#   plain      a scale
#   minimum    a scale, and the weight of the lowest code
#   zero       a scale, and the code that stands for 0
#   exponent   a byte e, for the scale 2 ** (e - 128)
# Or in int16 entries for each NEST inputs, with signed bytes in pairs:
#   nested          a float16, and its multiplier for each block
#   nested_halves   a float16, and its multiplier for each half of a block
#   nested_minimum  two float16s, and their multipliers for each block: the scale, and minus the minimum
SCALINGS = ("plain", "minimum", "zero", "exponent", "nested", "nested_halves", "nested_minimum")
_ENTRIES = dict(zip(SCALINGS, (1, 2, 2, 1, 5, 9, 10), strict=True))


class Coding(NamedTuple):
    """What a weight's words and scales mean. Ops take its `number` as their argument `bits`."""

    bits: int
    levels: str = "linear"
    scaling: str = "plain"
    # Whether `quantized_linear` rounds its rows to FP8 as well.
    fp8_rows: bool = False

    @property
    def number(self) -> int:
        levels, scaling = LEVELS.index(self.levels), SCALINGS.index(self.scaling)
        return self.bits | levels << 5 | scaling << 8 | self.fp8_rows << 11

    @classmethod
    def of(cls, number: int) -> Self:
        return cls(number & 31, LEVELS[number >> 5 & 7], SCALINGS[number >> 8 & 7], bool(number >> 11))

    @property
    def is_nested(self) -> bool:
        return self.scaling.startswith("nested")

    @property
    def has_offsets(self) -> bool:
        return self.scaling in ("minimum", "zero", "nested_minimum")

    @property
    def scale_dtypes(self) -> tuple[torch.dtype, ...]:
        if self.is_nested or self.scaling == "exponent":
            return (torch.int16 if self.is_nested else torch.uint8,)
        return torch.float16, torch.float32

    def takes_group(self, group: int) -> bool:
        if self.is_nested:
            return group == (BLOCK // 2 if self.scaling == "nested_halves" else BLOCK)
        return group > 0 and group % BLOCK == 0

    def span(self, group: int) -> int:
        """The fewest inputs whose scales can be read by themselves."""
        return NEST if self.is_nested else group

    def count_scales(self, depth: int, group: int) -> int:
        return -(-depth // self.span(group)) * _ENTRIES[self.scaling]


def count_blocks(depth: int) -> int:
    return -(-depth // BLOCK)


def count_words(depth: int, bits: int) -> int:
    return count_blocks(depth) * Coding.of(bits).bits


def to_words(codes: Tensor, bits: int) -> Tensor:
    """codes is int8 [N, K]."""
    bits = Coding.of(bits).bits
    codes = F.pad(codes, (0, -codes.shape[1] % BLOCK)) if codes.shape[1] % BLOCK else codes.contiguous()
    if bits == 8:
        return codes.view(torch.int32)
    quads = (codes + 2 ** (bits - 1)).view(torch.int32)
    if bits == 4:
        return _joined(quads, 4)
    if bits == 5:
        first, (a, b, c) = quads.unflatten(1, (-1, 8))[..., :5], (quads[:, each::8] for each in (5, 6, 7))
        rests = [_bits(x, 3, 2) | _bits(c, place, 1) << 2 for x, place in ((a, 3), (b, 4))]
        return (first | torch.stack([*(_bits(x, 0, 3) for x in (a, b, c)), *rests], dim=-1) << 5).flatten(1)
    low, high = _joined(_bits(quads, 0, 4), 4), _joined(_joined(_bits(quads, 4, 2), 2), 4)
    return torch.cat([low.unflatten(1, (-1, 4)), high.unflatten(1, (-1, 2))], dim=2).flatten(1)


def _bits(words: Tensor, first: int, count: int) -> Tensor:
    """Of each byte."""
    return (words >> first if first else words) & _EACH_BYTE * (2**count - 1)


def _joined(words: Tensor, width: int) -> Tensor:
    return torch.add(words[:, 0::2], words[:, 1::2], alpha=1 << width)


def from_words(words: Tensor, bits: int) -> Tensor:
    """The codes, with their padding."""
    bits = Coding.of(bits).bits
    if bits == 8:
        return words.contiguous().view(torch.int8)

    def fields(of: Tensor, width: int) -> Tensor:
        return torch.stack([_bits(of, first, width) for first in range(0, 8, width)], dim=-1).flatten(1)

    blocks = words.unflatten(1, (-1, bits))
    if bits == 5:
        a, b, c, d, e = _bits(blocks, 5, 3).unbind(-1)
        last = [
            a | _bits(d, 0, 2) << 3,
            b | _bits(e, 0, 2) << 3,
            c | _bits(d, 2, 1) << 3 | _bits(e, 2, 1) << 4,
        ]
        quads = torch.cat([_bits(blocks, 0, 5), torch.stack(last, dim=-1)], dim=-1).flatten(1)
    else:
        quads = fields(blocks[:, :, :4], 4)
        quads = quads if bits == 4 else quads | fields(blocks[:, :, 4:], 2) << 4
    return quads.contiguous().view(torch.int8) - 2 ** (bits - 1)


def nest(factors: Tensor, multipliers: Tensor) -> Tensor:
    """From float16 [N, nests, 1 or 2] and int8 [N, nests, 8 or 16]."""
    return torch.cat([x.contiguous().view(torch.int16) for x in (factors, multipliers)], dim=2).flatten(1)


def group_scales(stored: Tensor, coding: Coding) -> tuple[Tensor, Tensor | None]:
    """In fp32, each group's scale and, if the coding has offsets, the weight of its lowest code."""
    if coding.is_nested:
        nests, count = stored.unflatten(1, (-1, _ENTRIES[coding.scaling])), 1 + coding.has_offsets
        factors = nests[..., :count].view(torch.float16).float()
        multipliers = nests[..., count:].contiguous().view(torch.int8).unflatten(2, (-1, count))
        products = (multipliers * factors.unsqueeze(2)).flatten(1, 2)
        return products[..., 0], -products[..., 1] if coding.has_offsets else None
    if coding.scaling == "exponent":
        return (stored.int() << 23).view(torch.float32) / 2, None
    if not coding.has_offsets:
        return stored.float(), None
    scales, others = stored[:, 0::2].float(), stored[:, 1::2].float()
    return scales, others if coding.scaling == "minimum" else -(others + 2 ** (coding.bits - 1)) * scales


def scaled(codes: Tensor, scales: Tensor, depth: int, group: int, bits: int = 8) -> Tensor:
    """In fp32. The last group may be short."""
    coding, levels = Coding.of(bits), codes[:, :depth]
    if coding.levels == "e4m3":
        levels = levels.view(torch.float8_e4m3fn).float()
    elif coding.levels in TABLES:
        levels = codes.new_tensor(TABLES[coding.levels])[levels.int() + 8]
    factors, lowest = group_scales(scales, coding)
    factors = factors.repeat_interleave(group, dim=1)[:, :depth]
    if lowest is None:
        return levels * factors
    return (levels + 2.0 ** (coding.bits - 1)) * factors + lowest.repeat_interleave(group, dim=1)[:, :depth]


def dequantize_weight(
    weight: Tensor, scales: Tensor | None, part_features: int, depth: int, bits: int, group: int
) -> Tensor:
    if bits in BFLOAT_BITS:
        return unpack_bfloat(weight, scales, part_features, depth).float()
    assert scales is not None
    codes = from_words(unpack_weight(weight, part_features), bits)
    return scaled(codes, unpack_weight(scales, part_features), depth, group, bits)


def to_scaled_int8(x: Tensor) -> Tensor:
    """Each row of the last dimension becomes its int8 codes, followed by the bytes of its fp32 scale."""
    largest = x.float().abs().amax(-1, keepdim=True)
    codes = (x.float() * torch.where(largest > 1e-30, 127 / largest, 0)).round().to(torch.int8)
    return torch.cat([codes, (largest / 127).view(torch.int8)], dim=-1)


def from_scaled_int8(stored: Tensor) -> Tensor:
    return stored[..., :-SCALE_BYTES] * trailing_scales(stored)


def to_scaled_fp8(x: Tensor) -> Tensor:
    """As `to_scaled_int8`, with the bits of FP8 (E4M3) numbers in uint8."""
    largest = x.float().abs().amax(-1, keepdim=True)
    codes = (x.float() * torch.where(largest > 1e-30, FP8_LARGEST / largest, 0)).to(torch.float8_e4m3fn)
    return torch.cat([codes.view(torch.uint8), (largest / FP8_LARGEST).view(torch.uint8)], dim=-1)


def from_scaled_fp8(stored: Tensor) -> Tensor:
    return stored[..., :-SCALE_BYTES].view(torch.float8_e4m3fn).float() * trailing_scales(stored)


def trailing_scales(stored: Tensor) -> Tensor:
    return stored[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def rounded_rows(x: Tensor, fp8: bool = False) -> Tensor:
    """In fp32, what the last dimension of x stands for once its blocks are rounded to int8 or FP8."""
    size, depth = FP8_BLOCK if fp8 else BLOCK, x.shape[-1]
    blocks = F.pad(x, (0, -depth % size)).unflatten(-1, (-1, size))
    rounded = from_scaled_fp8(to_scaled_fp8(blocks)) if fp8 else from_scaled_int8(to_scaled_int8(blocks))
    return rounded.flatten(-2)[..., :depth]
