"""Times the ways to keep and multiply a bf16 matrix. The choice precedes loading, so weights are made up."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.launch_list import LaunchListBackend
from compilation.ops.bfloat import BFloatCoding, bfloat_shapes
from model_executor.kernels.cpu.packing import write_bfloat_rows
from model_executor.kernels.cpu.processor import panel_width
from model_executor.kernels.cpu.tuning import Matmul, Tuning, recorded, seconds_of, weights_per_run

_ROUNDS = 7
# Too many for a processor to learn where their corrections are.
_DISTINCT_PANELS = 32


class Memory(NamedTuple):
    allocate: Callable[[Sequence[int], torch.dtype], Tensor]
    # Gives zeros that take no memory until they are written.
    reserve: Callable[[Sequence[int], torch.dtype], Tensor]
    # Each is read again only after all the others, so that a cache holds as few of them as of a model's.
    num_weights: int


class Speed(NamedTuple):
    """Relative to another coding's."""

    # The geometric mean over the row counts, and the least at any of them.
    mean: float
    least: float
    # Whether the mean is above 1 in all rounds but one.
    is_steady: bool


def relative_speeds(
    features: int, depth: int, codings: Sequence[BFloatCoding], row_counts: Sequence[int], memory: Memory
) -> dict[BFloatCoding, Speed]:
    """Of the other codings, against the first."""
    layouts, backend = {coding.bits for coding in codings}, LaunchListBackend()
    stocks = {bits: _Stock(depth, bits, memory, memory.num_weights // len(layouts)) for bits in layouts}
    seconds = {coding: np.empty((len(row_counts), _ROUNDS)) for coding in codings}
    for (index, rows), turn in itertools.product(enumerate(row_counts), range(_ROUNDS)):
        for coding in codings[:: -1 if turn % 2 else 1]:
            matmuls = stocks[coding.bits].take(features, coding.group, weights_per_run(rows))
            seconds[coding][index, turn] = seconds_of(recorded(backend, matmuls, rows, Tuning()))
    return {coding: _speed(seconds[codings[0]] / seconds[coding]) for coding in codings[1:]}


def _speed(ratios: np.ndarray) -> Speed:
    medians, lost_rounds = np.median(ratios, axis=1), np.log(ratios).sum(axis=0) <= 0
    return Speed(statistics.geometric_mean(medians), float(medians.min()), bool(lost_rounds.sum() <= 1))


class _Stock:
    """Panels in one layout, which are handed out in a circle."""

    def __init__(self, depth: int, bits: int, memory: Memory, num_weights: int) -> None:
        self._depth, self._bits, self._next = depth, bits, 0
        distinct = _DISTINCT_PANELS * panel_width()
        copies = max(1, num_weights // (distinct * depth))
        shape, *spill = bfloat_shapes(1, copies * distinct, depth, panel_width(), bits)
        self._weight = memory.allocate(shape, torch.uint8)
        self._spill = memory.reserve(spill[0], torch.uint8) if spill else None
        self._num_panels = shape[1]
        rows = 0.02 * torch.randn(distinct, depth, generator=torch.Generator().manual_seed(0))
        write_bfloat_rows(rows, *self._panels(0, _DISTINCT_PANELS), 0, distinct)
        first, others = self._weight.view(copies, -1).split([1, copies - 1])
        others.copy_(first)

    def take(self, features: int, group: int, num_weights: int) -> list[Matmul]:
        """Matrices that have about so many weights together. One that has more is cut short."""
        wanted = min(max(2, num_weights // (self._depth * panel_width())), self._num_panels)
        size, matmuls = min(-(-features // panel_width()), wanted), []
        for _ in range(wanted // size):
            first = self._next if self._next + size <= self._num_panels else 0
            matmuls.append(Matmul(self._depth, *self._panels(first, size), self._bits, group))
            self._next = first + size
        return matmuls

    def _panels(self, first: int, count: int) -> tuple[Tensor, Tensor | None]:
        spill = None if self._spill is None else self._spill.narrow(1, first, count)
        return self._weight.narrow(1, first, count), spill
