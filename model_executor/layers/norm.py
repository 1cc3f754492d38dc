"""Normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.layers.context import BuildContext, WeightedLayer, Weights
from model_executor.models.spec import ModelSpec


class RMSNorm(WeightedLayer):
    def __init__(self, size: int, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__()
        self.eps, self.offset = spec.norm_eps, spec.norm_offset
        self.rms_norm = context.ops.layer_op("rms_norm")
        self.weight = context.parameter([size], torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.weight, self.eps)

    def load(self, weights: Weights, name: str) -> None:
        self.weight.copy_(weights.get(f"{name}.weight", tuple(self.weight.shape)).float() + self.offset)


class LayerNorm(WeightedLayer):
    def __init__(self, size: int, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__()
        self.eps = spec.norm_eps
        self.weight = context.parameter([size], context.activation_dtype)
        self.bias = context.parameter([size], context.activation_dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def load(self, weights: Weights, name: str) -> None:
        for key, parameter in self.named_parameters():
            parameter.copy_(weights.get(f"{name}.{key}", tuple(parameter.shape)))
