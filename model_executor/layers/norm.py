"""Normalisation."""

from collections.abc import Container, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.layers.context import BuildContext, Target, WeightedLayer


class RMSNorm(WeightedLayer):
    """`offset` is added to the checkpoint's weight."""

    def __init__(self, size: int, eps: float, context: BuildContext, offset: float = 0.0) -> None:
        super().__init__()
        self.eps, self.offset = eps, offset
        self.rms_norm = context.ops.layer_op("rms_norm")
        self.weight = context.parameter([size], torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.weight, self.eps)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        yield Target(
            f"{name}.weight", tuple(self.weight.shape), lambda x: self.weight.copy_(x.float() + self.offset)
        )


class LayerNorm(WeightedLayer):
    def __init__(self, size: int, eps: float, context: BuildContext) -> None:
        super().__init__()
        self.eps = eps
        self.weight = context.parameter([size], context.activation_dtype)
        self.bias = context.parameter([size], context.activation_dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        for key, parameter in (("weight", self.weight), ("bias", self.bias)):
            yield Target(f"{name}.{key}", tuple(parameter.shape), parameter.copy_)
