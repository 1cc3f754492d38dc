"""How the CPU kernels multiply in 16-bit integers, which takes half the instructions of fp32 on x86.

Weights and rows are rounded alike, in groups of inputs that each have an fp32 scale. A group is scaled so
that its length, the root of its sum of squares, is just under the root of 2 ** 31. By the Cauchy-Schwarz
inequality, the products of two groups then sum exactly in an int32. The error of a value is 1e-4 or less of
its group's root mean square, on average.

An int32 word holds two neighbouring inputs, padded with zeros to whole groups. The words and the scales are
packed into panels as any matrix is (see `packing`). The ops round the rows if `group` is GROUP. The reference
also takes 1, and then does not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.packing import packed_shape, unpack_weight

# What the ops take as `bits`: so many and a sign.
INT16_BITS = 15
GROUP = 128
# Rounding can lengthen a group by half the root of GROUP.
_LONGEST = 46300
# The largest code is a multiple of this, so that it does not hang on the last bits of the length.
_STRIDE, _MOST_STRIDES = 128, 255
# Below it, squares underflow and the length is unknown.
_SMALLEST = 1e-15


def int16_shapes(parts: int, features: int, depth: int, width: int) -> list[tuple[int, ...]]:
    """Of the words and of the scales."""
    groups = -(-depth // GROUP)
    return [packed_shape(parts, features, count, width) for count in (groups * GROUP // 2, groups)]


def to_int16(x: Tensor) -> tuple[Tensor, Tensor]:
    """The words and the scales of x [N, K]."""
    groups = F.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    largest, length = groups.abs().amax(-1, keepdim=True), groups.norm(dim=-1, keepdim=True)
    top = (largest / length * (_LONGEST / _STRIDE)).floor().clamp(max=_MOST_STRIDES) * _STRIDE
    is_zero = largest < _SMALLEST
    codes = (groups * torch.where(is_zero, 0, top / largest)).round().to(torch.int16)
    return codes.flatten(1).view(torch.int32), torch.where(is_zero, 0, largest / top).flatten(1)


def from_int16(words: Tensor, scales: Tensor, depth: int) -> Tensor:
    codes = words.contiguous().view(torch.int16).unflatten(1, (-1, GROUP))
    return (codes * scales.unsqueeze(-1)).flatten(1)[:, :depth]


def int16_linear(
    x: Tensor, weight: Tensor, scales: Tensor, features: int, bias: Tensor | None, group: int
) -> Tensor:
    matrix = from_int16(unpack_weight(weight, features), unpack_weight(scales, features), x.shape[1])
    return F.linear(from_int16(*to_int16(x), x.shape[1]) if group == GROUP else x, matrix, bias)
