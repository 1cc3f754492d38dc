"""How the CPU kernels keep bf16 weights: as bytes [parts, panels, bytes / width, width], in 16 bits or in 12.

With 16 bits, a panel is [K / 2, width, 2]: each feature has two neighbouring inputs side by side, as the bf16
instructions take them. K is padded with zeros to a multiple of 32.

With 12 bits nothing is lost. A weight keeps its low byte, and a 4-bit code stands for its high byte, which
has the sign and most of the exponent and so takes few values. A panel starts with a header:

- the 16 high bytes that the codes stand for;
- a 32-bit flag that says whether the panel has spilled, and the number of corrections;
- room for a correction for about one weight in 500. Each is a weight's place, times 256, plus its high byte.

Each step of four inputs then has three vectors of 2 * width bytes: the low bytes of its first pairs, those of
its second pairs, and the codes, whose low halves belong to the first pairs. Every 16 bytes of a vector have
eight weights of the panel's first width / 2 features, and then eight of the others.

A panel that needs more corrections spills, and so takes 16 bits: its codes are the low halves of the high
bytes, and their other halves are in a second tensor. That tensor takes memory only where it is written.

The ops take the spill in place of scales. Their `group` says how to multiply: 1 leaves the rows in fp32, 2
rounds them to bf16, and 3 does so too but keeps off AMX.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from compilation.ops.packing import packed_shape

BFLOAT_BITS = (12, 16)
EXACT_GROUP, ROUNDING_GROUP, UNTILED_GROUP = 1, 2, 3
_TABLE_BYTES, _FIXED_HEADER_BYTES = 16, 24
# Bounds the temporaries.
_WEIGHTS_AT_ONCE = 1 << 20


class BFloatCoding(NamedTuple):
    bits: int
    group: int


def bfloat_shapes(parts: int, features: int, depth: int, width: int, bits: int) -> list[tuple[int, ...]]:
    """Of the weight and, with 12 bits, of its spill."""
    stored = depth + -depth % 32
    header = _FIXED_HEADER_BYTES + stored * width // 128
    lines = [2 * stored] if bits == 16 else [(header + -header % 64) // width + stored * 3 // 2, stored // 2]
    return [packed_shape(parts, features, count, width) for count in lines]


def as_multiplied(x: Tensor, bits: int, group: int) -> Tensor:
    """A row is rounded relative to its largest magnitude, which is thus kept exactly."""
    if bits not in BFLOAT_BITS or group == EXACT_GROUP:
        return x
    largest = x.abs().amax(-1, keepdim=True)
    return (x * torch.where(largest > 1e-30, 1 / largest, 0)).bfloat16() * largest


def unpack_bfloat(weight: Tensor, spill: Tensor | None, part_features: int, depth: int) -> Tensor:
    """[features, depth], in bf16."""
    parts, _, lines, width = weight.shape
    pairs = weight.flatten(0, 1).flatten(1)
    if spill is not None:
        count = max(1, _WEIGHTS_AT_ONCE // (lines * width))
        slabs = zip(pairs.split(count), spill.flatten(0, 1).flatten(1).split(count), strict=True)
        pairs = torch.cat([_from_12_bits(*slab, 2 * width) for slab in slabs])
    rows = pairs.view(torch.bfloat16).unflatten(1, (-1, width, 2)).transpose(1, 2).flatten(2)
    return rows.reshape(parts, -1, rows.shape[2])[:, :part_features, :depth].flatten(0, 1)


def spilled_panels(weight: Tensor) -> Tensor:
    """Of a weight in 12 bits."""
    return weight.flatten(-2)[..., _TABLE_BYTES] != 0


def _from_12_bits(panels: Tensor, spill: Tensor, vector: int) -> Tensor:
    def halves(packed: Tensor) -> Tensor:
        return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)

    header, steps = panels.split([panels.shape[1] - 3 * spill.shape[1], 3 * spill.shape[1]], dim=1)
    steps, words = (
        steps.unflatten(1, (-1, 3, vector)),
        header[:, _TABLE_BYTES:].contiguous().view(torch.int32),
    )
    codes, spilled, corrections = halves(steps[:, :, 2]), words[:, 0] != 0, words[:, 2:].long() % 2**32
    high = header.gather(1, codes.long())
    used = torch.arange(corrections.shape[1]) < words[:, 1:2]
    high[used.nonzero()[:, 0], corrections[used] >> 8] = corrections[used].to(torch.uint8)
    high[spilled] = codes[spilled] | halves(spill[spilled].unflatten(1, (-1, vector))) << 4
    values = torch.stack([steps[:, :, :2].flatten(1), high], dim=2)
    return values.view(len(panels), -1, vector // 16, 2, 16).transpose(2, 3).flatten(1)
