"""Every coding that a checkpoint can have, and random weights in it."""

import torch

from compilation.ops.packing import packed_shape
from compilation.ops.quantized import Coding, to_words
from model_executor.formats.rounding import quantize
from tests.support.kernel_cases import pack_weight

CODINGS = {
    "-".join(map(str, fields)): Coding(*fields)
    for fields in [
        *(
            (4, "linear", scaling)
            for scaling in ("minimum", "zero", "nested", "nested_halves", "nested_minimum")
        ),
        *((5, "linear", scaling) for scaling in ("plain", "minimum", "nested", "nested_minimum")),
        (6, "linear", "nested_halves"),
        (8, "linear", "zero"),
        (4, "normal", "plain"),
        (4, "normal", "nested"),
        (4, "e2m1", "exponent"),
        (8, "e4m3", "plain"),
    ]
}


def random_codes(coding, features, depth, group=None):
    """Every code occurs. The first two features have only the lowest and only the highest."""
    group = group or (16 if coding.scaling == "nested_halves" else 64 if coding.scaling == "zero" else 32)
    dtype = torch.float32 if coding.bits == 8 else coding.scale_dtypes[0]
    matrix = quantize(torch.randn(features, depth) / (2 * depth**0.5), coding.number, group, dtype)
    limit = 2 ** (coding.bits - 1)
    matrix.codes.random_(-limit, limit)
    if coding.levels == "e4m3":
        matrix.codes[matrix.codes & 127 == 127] = 1  # NaN
    else:
        matrix.codes[0], matrix.codes[1] = -limit, limit - 1
    return matrix


def packed_codes(matrix, width, parts=1):
    """As arguments of `fused_linear`."""
    packed = {"bits": matrix.bits, "group": matrix.group}
    for name, rows in (("weight", to_words(matrix.codes, matrix.bits)), ("scales", matrix.scales)):
        packed[name] = rows.new_empty(packed_shape(parts, len(rows) // parts, rows.shape[1], width))
        pack_weight(rows, packed[name])
    return packed
