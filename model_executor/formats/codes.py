"""Quantized weights on their way from a checkpoint to a format. They stand in for tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compilation.ops.quantized import Coding, scaled
from model_executor.checkpoint import CheckpointError


@dataclass(frozen=True)
class QuantizedMatrix:
    """`compilation.ops.quantized` says what its codes and scales mean."""

    codes: Tensor  # int8 [N, K]
    scales: Tensor
    group: int
    bits: int = 8
    # The input that each column of the codes belongs to, unless they are in order.
    order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def T(self) -> "Transposed":
        return Transposed(self)

    def dequantized(self) -> Tensor:
        weights = scaled(self.codes, self.scales, self.shape[1], self.group, self.bits)
        return weights if self.order is None else weights[:, self.order.argsort()]

    def __getitem__(self, kept: tuple[slice, slice]) -> "QuantizedMatrix":
        (rows, columns), coding = kept, Coding.of(self.bits)
        span, scales = coding.span(self.group), self.scales[rows]
        if self.order is not None and (columns.start, columns.stop) != (0, self.shape[1]):
            raise CheckpointError(
                "a matrix whose inputs are stored in another order, as with activation order, "
                "cannot be divided among ranks; use one"
            )
        if coding.is_nested or self.shape[1] > span:
            if columns.start % span:
                raise CheckpointError(
                    f"tensor_parallel_size cuts a matrix at input {columns.start}, inside one of the "
                    f"checkpoint's groups of {span}; use fewer ranks"
                )
            first, end = (coding.count_scales(each, self.group) for each in (columns.start, columns.stop))
            scales = scales[:, first:end]
        return replace(self, codes=self.codes[kept], scales=scales)


@dataclass(frozen=True)
class Transposed:
    """For a layer that wants [inputs, outputs]."""

    T: QuantizedMatrix

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.T.shape)[::-1]

    def dequantized(self) -> Tensor:
        return self.T.dequantized().T

    def __getitem__(self, kept: tuple[slice, slice]) -> "Transposed":
        return self.T[kept[::-1]].T


@dataclass(frozen=True)
class Stack:
    """The matrices of all experts, decoded one at a time."""

    shape: tuple[int, ...]
    matrix: Callable[[int], QuantizedMatrix | Transposed]

    def __iter__(self) -> Iterator[QuantizedMatrix | Transposed]:
        return map(self.matrix, range(self.shape[0]))

    def dequantized(self) -> Tensor:
        return torch.stack([matrix.dequantized() for matrix in self])


Quantized = QuantizedMatrix | Transposed | Stack


def in_floats(weight: Tensor | Quantized) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantized()
