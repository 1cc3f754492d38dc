"""Rounds a matrix to codes and scales."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.quantized import FP8_LARGEST, NEST, TABLES, Coding, group_scales, nest
from model_executor.formats.codes import QuantizedMatrix

# Small enough for the processor's cache, since rounding passes over it many times.
_SLAB_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 25}
# Where a group's largest weight may land, in steps beyond the lowest code.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5)
LEAST_INPUT_SCALE = 1 / 64


def input_scales(matrix: Tensor) -> Tensor:
    """Dividing by these gives every input weights of one size; the rows are multiplied by them instead.

    The inputs with the largest activations tend to have the smallest weights, which 4 bits would round to 0.
    """
    squares = sum(slab.float().square().sum(0) for slab in matrix.split(256))
    assert isinstance(squares, Tensor)
    return (squares / squares.mean()).nan_to_num_(1.0).sqrt_().clamp_(min=LEAST_INPUT_SCALE)


def quantize(matrix: Tensor, bits: int, group: int, dtype: torch.dtype) -> QuantizedMatrix:
    """`bits` is the number of a `Coding`, and `dtype` that of its scales."""
    coding, depth = Coding.of(bits), matrix.shape[1]
    codes = matrix.new_empty(matrix.shape, dtype=torch.int8)
    scales = matrix.new_empty((len(matrix), coding.count_scales(depth, group)), dtype=dtype)
    rows = max(1, _SLAB_ELEMENTS[matrix.device.type] // depth)
    for slab, slab_codes, slab_scales in zip(*(x.split(rows) for x in (matrix, codes, scales)), strict=True):
        groups = F.pad(slab.float(), (0, -depth % coding.span(group))).unflatten(1, (-1, group))
        slab_scales.copy_(_as_stored(*_best_scales(groups, coding), coding, group))
        # By the scales as they are stored.
        slab_codes.copy_(_codes(groups, *group_scales(slab_scales, coding), coding).flatten(1)[:, :depth])
    return QuantizedMatrix(codes, scales, group, bits)


def _best_scales(groups: Tensor, coding: Coding) -> tuple[Tensor, Tensor | None]:
    """As `group_scales` gives them."""
    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    if coding.has_offsets:
        return (high - low) / (2**coding.bits - 1), low
    extreme = torch.where(high > -low, high, low)
    if coding.levels == "normal":
        return extreme / TABLES["normal"][0], None
    if coding.levels == "linear" and coding.bits < 8:
        return _fitted_scales(groups, extreme.unsqueeze(-1), 2 ** (coding.bits - 1)).squeeze(-1), None
    return extreme.abs() / {"linear": 127, "e2m1": 12, "e4m3": FP8_LARGEST}[coding.levels], None


def _fitted_scales(groups: Tensor, extreme: Tensor, limit: int) -> Tensor:
    """Tries a few scales, refits each to its codes by least squares, and keeps the one that errs least."""
    best, best_gain = extreme / -limit, torch.zeros_like(extreme)
    for overshoot in _OVERSHOOTS:
        codes = (groups * _inverse(extreme / -(limit + overshoot))).round_().clamp_(-limit, limit - 1)
        overlap = (codes * groups).sum(-1, keepdim=True)
        scale = overlap / codes.square_().sum(-1, keepdim=True).clamp_(min=1)
        gain = scale * overlap
        best, best_gain = torch.where(gain > best_gain, scale, best), torch.maximum(gain, best_gain)
    return best


def _inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _as_stored(scales: Tensor, lowest: Tensor | None, coding: Coding, group: int) -> Tensor:
    if coding.is_nested:
        values = torch.stack([scales] if lowest is None else [scales, -lowest], dim=-1)
        values = values.unflatten(1, (-1, NEST // group))
        # One step more, since float16 may round down, and a long way where it is subnormal.
        factors = (values.abs().amax(2) / 127 + 2**-24).half()
        multipliers = (values / factors.unsqueeze(2)).round_().clamp_(-127, 127)
        return nest(factors, multipliers.flatten(2).to(torch.int8))
    if coding.scaling == "exponent":
        return (scales.log2().ceil_() + 128).clamp_(1, 254)
    if lowest is None:
        return scales
    zeros = (lowest * -_inverse(scales)).round_() - 2 ** (coding.bits - 1)
    return torch.stack([scales, lowest if coding.scaling == "minimum" else zeros], dim=-1).flatten(1)


def _codes(groups: Tensor, scales: Tensor, lowest: Tensor | None, coding: Coding) -> Tensor:
    limit = 2 ** (coding.bits - 1)
    if lowest is not None:
        groups = groups - (lowest + limit * scales).unsqueeze(-1)
    levels = groups * _inverse(scales).unsqueeze(-1)
    if coding.levels == "e4m3":
        return levels.clamp_(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.int8)
    if coding.levels in TABLES:
        borders, codes = _borders(coding.levels, groups.device)
        return codes[torch.bucketize(levels, borders)]
    return levels.round_().clamp_(-limit, limit - 1)


@functools.cache
def _borders(levels: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Between a table's levels as they rise, and the code of each level."""
    rising, indices = torch.tensor(TABLES[levels], dtype=torch.float32, device=device).sort()
    return (rising[1:] + rising[:-1]) / 2, indices - 8
