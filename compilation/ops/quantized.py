"""How quantized weights, activations and cache entries are laid out.

A weight is signed codes, and a scale for each `group` inputs of an output feature. Its codes are padded with
zeros to whole blocks of inputs and kept in int32 words, lowest byte first. A word holds four 8-bit codes, or
eight 4-bit ones, plus 8: byte b has input b in its low half and input 4 + b in its high half. The words and
the scales are then packed into panels as any matrix is (see `packing`).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.bfloat import BFLOAT_BITS, unpack_bfloat
from compilation.ops.packing import unpack_weight

# Inputs that share an activation's scale. A weight's group is a multiple of it.
BLOCK = 32
SCALE_BYTES = 4


def count_blocks(depth: int) -> int:
    return -(-depth // BLOCK)


def count_words(depth: int, bits: int) -> int:
    return count_blocks(depth) * BLOCK * bits // 32


def to_words(codes: Tensor, bits: int) -> Tensor:
    """codes is int8 [N, K]."""
    codes = F.pad(codes, (0, -codes.shape[1] % BLOCK)) if codes.shape[1] % BLOCK else codes
    if bits == 4:
        halves = (codes + 8).view(torch.uint8).unflatten(1, (-1, 2, 4))
        codes = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    return codes.contiguous().view(torch.int32)


def from_words(words: Tensor, bits: int) -> Tensor:
    """The codes, with their padding."""
    codes = words.contiguous().view(torch.int8)
    if bits == 4:
        quads = codes.unflatten(1, (-1, 4))
        codes = torch.cat([quads & 15, quads >> 4 & 15], dim=2).flatten(1) - 8
    return codes


def scaled(codes: Tensor, scales: Tensor, depth: int, group: int) -> Tensor:
    """In fp32. The last group may be short."""
    return codes[:, :depth] * scales.float().repeat_interleave(group, dim=1)[:, :depth]


def dequantize_weight(
    weight: Tensor, scales: Tensor | None, part_features: int, depth: int, bits: int, group: int
) -> Tensor:
    if bits in BFLOAT_BITS:
        return unpack_bfloat(weight, scales, part_features, depth).float()
    assert scales is not None
    codes = from_words(unpack_weight(weight, part_features), bits)
    return scaled(codes, unpack_weight(scales, part_features), depth, group)


def to_scaled_int8(x: Tensor) -> Tensor:
    """Each row of the last dimension becomes its int8 codes, followed by the bytes of its fp32 scale."""
    largest = x.float().abs().amax(-1, keepdim=True)
    codes = (x.float() * torch.where(largest > 1e-30, 127 / largest, 0)).round().to(torch.int8)
    return torch.cat([codes, (largest / 127).view(torch.int8)], dim=-1)


def from_scaled_int8(stored: Tensor) -> Tensor:
    scale = stored[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return stored[..., :-SCALE_BYTES] * scale
