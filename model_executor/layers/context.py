"""What layers need to know when they are built, and how they get their weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from compilation.ops import OpSet
from model_executor.models.spec import RopeSpec


@dataclass(frozen=True)
class BuildContext:
    ops: OpSet
    device: torch.device
    activation_dtype: torch.dtype
    weight_dtype: torch.dtype
    max_model_len: int
    allocate: Callable[[Sequence[int], torch.dtype], Tensor]
    rope_tables: dict[RopeSpec, Tensor] = field(default_factory=dict)

    def parameter(self, shape: Sequence[int], dtype: torch.dtype) -> nn.Parameter:
        return nn.Parameter(self.allocate(shape, dtype), requires_grad=False)


class Weights(Protocol):
    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The checkpoint's tensor, which must have this shape."""

    def __contains__(self, name: str) -> bool: ...


class WeightedLayer(nn.Module):
    def load(self, weights: Weights, name: str) -> None:
        """Fills this layer's own parameters in place. `name` is its path in the model."""
        raise NotImplementedError
