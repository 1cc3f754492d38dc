"""Takes the blocks of GGUF's quantized types apart, into our codes and scales. No value changes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from model_executor.formats.codes import QuantizedMatrix
from model_executor.formats.integers import Scheme

Bytes = np.ndarray
# Takes [blocks, bytes], and gives the codes counted from the lowest, and the bytes of the scales.
Split = Callable[[Bytes], tuple[Bytes, Bytes]]
# Keeps a slab's temporaries in the processor's cache.
_SLAB_BYTES = 1 << 18


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold that many values in their lowest bits, the next so many above them, and so on."""
    wide = np.dtype(f"u{min(run, 8)}")  # as many bytes at once as a number holds
    words = np.ascontiguousarray(packed).view(wide).reshape(len(packed), -1, run // wide.itemsize)
    mask = wide.type(int.from_bytes(bytes([2**bits - 1]) * wide.itemsize))
    fields = np.stack([words >> wide.type(shift) & mask for shift in range(0, 8, bits)], axis=2)
    return fields.reshape(len(packed), -1).view(np.uint8)


def _four_bits(scale_bytes: int) -> Split:
    return lambda blocks: (_fields(blocks[:, scale_bytes:], 4, 16), blocks[:, :scale_bytes])


def _five_bits(scale_bytes: int) -> Split:
    def split(blocks: Bytes) -> tuple[Bytes, Bytes]:
        scales, high, low = np.hsplit(blocks, [scale_bytes, scale_bytes + 4])
        fifth = np.unpackbits(high.ravel(), bitorder="little").reshape(len(blocks), -1)
        return _fields(low, 4, 16) | fifth * 16, scales

    return split


def _q8_0(blocks: Bytes) -> tuple[Bytes, Bytes]:
    return blocks[:, 2:] ^ 128, blocks[:, :2]


def _scales_and_minimums(blocks: Bytes) -> Bytes:
    """Eight pairs of 6 bits in 12 bytes. The last four keep their top bits above the first four."""
    factors, first, rest = blocks[:, :4], blocks[:, 4:12], blocks[:, 12:16]
    last = _fields(rest, 4, 4) | first >> 6 << 4
    pairs = np.stack([first & 63, last], axis=1).reshape(-1, 2, 2, 4).swapaxes(2, 3)
    return np.hstack([factors, pairs.reshape(-1, 16)])


def _q4_k(blocks: Bytes) -> tuple[Bytes, Bytes]:
    return _fields(blocks[:, 16:], 4, 32), _scales_and_minimums(blocks)


def _q5_k(blocks: Bytes) -> tuple[Bytes, Bytes]:
    return _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16, _scales_and_minimums(
        blocks
    )


def _q6_k(blocks: Bytes) -> tuple[Bytes, Bytes]:
    low, high, multipliers, factor = np.hsplit(blocks, [128, 192, 208])
    return _fields(low, 4, 64) | _fields(high, 2, 32) * 16, np.hstack([factor, multipliers])


def _q3_k(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """Its levels, from -4 to 3, go into 4 bits."""
    high, low, low_multipliers, high_multipliers, factor = np.hsplit(blocks, [32, 96, 104, 108])
    multipliers = (_fields(low_multipliers, 4, 8) | _fields(high_multipliers, 2, 4) * 16) - 32
    return (_fields(low, 2, 32) | _fields(high, 1, 32) * 4) + 4, np.hstack([factor, multipliers])


def _iq4_xs(blocks: Bytes) -> tuple[Bytes, Bytes]:
    factor, high, low, codes = np.hsplit(blocks, [2, 4, 8])
    return _fields(codes, 4, 16), np.hstack([factor, (_fields(low, 4, 1) | _fields(high, 2, 1) * 16) - 32])


class BlockType(NamedTuple):
    scheme: Scheme
    split: Split


def _type(bits: int, split: Split, scaling: str = "plain", levels: str = "linear") -> BlockType:
    dtype = "int16" if scaling.startswith("nested") else "uint8" if scaling == "exponent" else "float16"
    group = 16 if scaling == "nested_halves" else 32
    return BlockType(Scheme(bits, group, dtype, True, levels=levels, scaling=scaling), split)


BLOCK_TYPES = {
    "Q8_0": _type(8, _q8_0),
    "Q4_0": _type(4, _four_bits(2)),
    "Q4_1": _type(4, _four_bits(4), "minimum"),
    "Q5_0": _type(5, _five_bits(2)),
    "Q5_1": _type(5, _five_bits(4), "minimum"),
    "Q3_K": _type(4, _q3_k, "nested_halves"),
    "Q4_K": _type(4, _q4_k, "nested_minimum"),
    "Q5_K": _type(5, _q5_k, "nested_minimum"),
    "Q6_K": _type(6, _q6_k, "nested_halves"),
    "IQ4_NL": _type(4, _four_bits(2), levels="normal"),
    "IQ4_XS": _type(4, _iq4_xs, "nested", "normal"),
    "MXFP4": _type(4, _four_bits(1), "exponent", "e2m1"),
}


def decode(rows: Bytes, kind: str) -> QuantizedMatrix:
    """`rows` has the bytes of each feature."""
    (scheme, split), (size, block_bytes) = BLOCK_TYPES[kind], GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    depth = rows.shape[1] // block_bytes * size
    codes = torch.empty(len(rows), depth, dtype=torch.int8)
    scales = torch.empty(len(rows), scheme.coding.count_scales(depth, scheme.group), dtype=scheme.dtype)
    code_bytes, scale_bytes = (each.view(torch.uint8).numpy() for each in (codes, scales))
    for first in range(0, len(rows), step := max(1, _SLAB_BYTES // rows.shape[1])):
        slab = rows[first : first + step]
        lifted, stored = split(slab.reshape(-1, block_bytes))
        np.subtract(
            lifted.reshape(len(slab), -1), 2 ** (scheme.bits - 1), out=code_bytes[first : first + step]
        )
        scale_bytes[first : first + step] = stored.reshape(len(slab), -1)
    return QuantizedMatrix(codes, scales, scheme.group, scheme.coding.number)
