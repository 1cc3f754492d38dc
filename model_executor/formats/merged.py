"""Layers that we merge, but that are stored in different formats."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from model_executor.formats.base import Format, Matrix, MatrixShape, Spans, Storage
from model_executor.kernels.cpu.tuning import Matmul


class MergedMatrix(Matrix):
    """One matmul for each run of features that share a format."""

    def __init__(self, shape: MatrixShape, storage: Storage, sections: Sequence[tuple[Format, int]]) -> None:
        super().__init__(shape, storage)
        runs = [
            (kind, sum(size for _, size in alike))
            for kind, alike in itertools.groupby(sections, lambda each: each[0])
        ]
        self.sizes = [size for _, size in runs]
        self.runs = nn.ModuleDict()
        for index, (kind, size) in enumerate(runs):
            balanced_parts = shape.balanced_parts * size // shape.features
            self.runs[str(index)] = kind(MatrixShape(size, shape.columns, 1, balanced_parts), storage)
        self.weight_limit = min(matrix.weight_limit for matrix in self._matrices())

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self.sizes}"

    def _matrices(self) -> list[Any]:
        return list(self.runs.values())

    def store(self, source: Any, spans: Spans, expert: tuple[int, ...] = ()) -> None:
        for matrix, end in zip(self._matrices(), itertools.accumulate(self.sizes), strict=True):
            start = end - matrix.features
            if own := [(rows, first - start) for rows, first in spans if start <= first < end]:
                matrix.store(source, own, expert)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        biases = [None] * len(self.sizes) if bias is None else bias.split(self.sizes)
        return torch.cat(
            [matrix(x, own) for matrix, own in zip(self._matrices(), biases, strict=True)], dim=-1
        )

    def to_tune(self) -> Matmul | None:
        return self._matrices()[0].to_tune()
