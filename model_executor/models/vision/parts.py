"""A tower's weights. They go by the checkpoint's names, stay whole on every rank, and are not quantized."""

import functools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compilation.ops import reference
from model_executor.formats.base import MatrixShape
from model_executor.formats.floats import float_matrix
from model_executor.layers.context import BuildContext, Target, WeightedLayer

_target = functools.partial(Target, may_be_quantized=False)


@dataclass(frozen=True)
class Name:
    """A path in each of its spellings. All compare equal, so that layers that differ in no more are alike."""

    spellings: tuple[str, ...] = field(compare=False)

    def __truediv__(self, part: str) -> "Name":
        return Name(tuple(f"{each.removesuffix('.')}.{part}" for each in self.spellings))

    def among(self, stored: Container[str]) -> str:
        return next((each for each in self.spellings if each in stored), self.spellings[0])


class Values(WeightedLayer):
    """A tensor that is kept as it is stored."""

    def __init__(self, name: Name, shape: Sequence[int], dtype: torch.dtype, context: BuildContext) -> None:
        super().__init__()
        self.name, self.value = name, context.parameter(shape, dtype)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        value = self.value
        yield _target(self.name.among(stored), tuple(value.shape), value.copy_, dtype=value.dtype)


class Norm(nn.Module):
    def __init__(self, name: Name, size: int, eps: float, context: BuildContext) -> None:
        super().__init__()
        self.eps = eps
        self.weight = Values(name / "weight", [size], context.activation_dtype, context)
        self.bias = Values(name / "bias", [size], context.activation_dtype, context)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight.value, self.bias.value, self.eps)


class Projection(WeightedLayer):
    """The layers of these names side by side. For a convolution over one patch, `inputs` has its sizes."""

    def __init__(
        self,
        names: Sequence[Name],
        inputs: Sequence[int],
        features: int,
        context: BuildContext,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.names, self.stored_shape = list(names), (features, *inputs)
        total = features * len(names)
        self.matrix = float_matrix(MatrixShape(total, range(math.prod(inputs))), context)
        self.bias = context.parameter([total], context.activation_dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x, self.bias)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        features = self.stored_shape[0]
        for index, each in enumerate(self.names):
            store = functools.partial(self._store, index * features)
            yield _target((each / "weight").among(stored), self.stored_shape, store, self.matrix.weight_limit)
            if self.bias is not None:
                part = self.bias[index * features : (index + 1) * features]
                yield _target((each / "bias").among(stored), (features,), part.copy_)

    def _store(self, first: int, weight: Any) -> None:
        self.matrix.store(weight.flatten(1), [(range(len(weight)), first)])


class BareProjection(Projection):
    """One tensor, stored as [inputs, outputs]."""

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        shape, limit = self.stored_shape[::-1], self.matrix.weight_limit
        yield _target(self.names[0].among(stored), shape, lambda weight: self._store(0, weight.T), limit)


class MLP(nn.Module):
    def __init__(
        self,
        names: tuple[Name, Name],
        sizes: tuple[int, int, int],
        activation: str,
        context: BuildContext,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.up = Projection(names[:1], sizes[:1], sizes[1], context, bias)
        self.down = Projection(names[1:], sizes[1:2], sizes[2], context, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.activation == "quick_gelu":
            return self.down(x * torch.sigmoid(1.702 * x))
        return self.down(reference.activate(x, self.activation))
