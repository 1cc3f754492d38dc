"""Normalisation."""

import torch
from torch import Tensor

from model_executor.layers.context import BuildContext, WeightedLayer, Weights


class RMSNorm(WeightedLayer):
    def __init__(self, size: int, eps: float, context: BuildContext) -> None:
        super().__init__()
        self.eps = eps
        self.rms_norm = context.ops.layer_op("rms_norm")
        self.weight = context.parameter([size], torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.weight, self.eps)

    def load(self, weights: Weights, name: str) -> None:
        self.weight.copy_(weights.get(f"{name}.weight", tuple(self.weight.shape)))
