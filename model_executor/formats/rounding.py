"""Rounds a matrix to integer codes and scales."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.checkpoint import CheckpointError

# Small enough for the processor's cache, since rounding passes over it many times.
_SLAB_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 25}
# Where a group's largest weight may land among the 4-bit codes, which end at -8.
_INT4_REACHES = (8.0, 7.0, 7.5, 8.5)
LEAST_INPUT_SCALE = 1 / 64


@dataclass(frozen=True)
class QuantizedMatrix:
    """Feature n has the weight codes[n, k] * scales[n, k // group] for input k."""

    codes: Tensor  # int8 [N, K]
    scales: Tensor
    group: int

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantized(self) -> Tensor:
        return self.codes * self.scales.repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

    def __getitem__(self, kept: tuple[slice, slice]) -> "QuantizedMatrix":
        rows, columns = kept
        if self.scales.shape[1] == 1:
            return QuantizedMatrix(self.codes[kept], self.scales[rows], self.group)
        if columns.start % self.group:
            raise CheckpointError(
                f"tensor_parallel_size cuts a matrix at input {columns.start}, inside one of the "
                f"checkpoint's groups of {self.group}; use fewer ranks"
            )
        groups = slice(columns.start // self.group, -(-columns.stop // self.group))
        return QuantizedMatrix(self.codes[kept], self.scales[rows, groups], self.group)


def input_scales(matrix: Tensor) -> Tensor:
    """Dividing by these gives every input weights of one size; the rows are multiplied by them instead.

    The inputs with the largest activations tend to have the smallest weights, which 4 bits would round to 0.
    """
    squares = sum(slab.float().square().sum(0) for slab in matrix.split(256))
    assert isinstance(squares, Tensor)
    return (squares / squares.mean()).nan_to_num_(1.0).sqrt_().clamp_(min=LEAST_INPUT_SCALE)


def quantize(matrix: Tensor, bits: int, group: int, dtype: torch.dtype) -> QuantizedMatrix:
    """`dtype` is that of the scales."""
    depth = matrix.shape[1]
    codes = matrix.new_empty(matrix.shape, dtype=torch.int8)
    scales = matrix.new_empty((len(matrix), -(-depth // group)), dtype=dtype)
    rows = max(1, _SLAB_ELEMENTS[matrix.device.type] // depth)
    limit = 2 ** (bits - 1)
    for slab, slab_codes, slab_scales in zip(*(x.split(rows) for x in (matrix, codes, scales)), strict=True):
        groups = F.pad(slab.float(), (0, -depth % group)).unflatten(1, (-1, group))
        best = _int4_scales(groups) if bits == 4 else groups.abs().amax(-1, keepdim=True) / 127
        slab_scales.copy_(best.squeeze(-1))
        rounded = _round(groups, slab_scales.float().unsqueeze(-1), -limit, limit - 1)
        slab_codes.copy_(rounded.flatten(1)[:, :depth])
    return QuantizedMatrix(codes, scales, group)


def _round(groups: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    return (groups * scales.reciprocal().nan_to_num_(posinf=0, neginf=0)).round_().clamp_(low, high)


def _int4_scales(groups: Tensor) -> Tensor:
    """Tries a few scales, refits each to its codes by least squares, and keeps the one that errs least."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    best, best_gain = extreme / -8, torch.zeros_like(extreme)
    for reach in _INT4_REACHES:
        codes = _round(groups, extreme / -reach, -8, 7)
        overlap = (codes * groups).sum(-1, keepdim=True)
        scale = overlap / codes.square_().sum(-1, keepdim=True).clamp_(min=1)
        gain = scale * overlap
        best, best_gain = torch.where(gain > best_gain, scale, best), torch.maximum(gain, best_gain)
    return best
