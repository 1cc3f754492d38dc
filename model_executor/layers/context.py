"""What layers need to know when they are built, and how they get their weights."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilation.ops import OpSet
from model_executor.distributed.config import ShardConfig
from model_executor.formats.scheme import SchemeOf
from model_executor.models.spec import RopeSpec


@dataclass(frozen=True)
class BuildContext:
    ops: OpSet
    device: torch.device
    activation_dtype: torch.dtype
    weight_dtype: torch.dtype
    max_model_len: int
    allocate: Callable[[Sequence[int], torch.dtype], Tensor]
    scheme_of: SchemeOf = lambda _: None
    shard: ShardConfig = field(default_factory=ShardConfig)
    rope_tables: dict[RopeSpec, Tensor] = field(default_factory=dict)

    def parameter(self, shape: Sequence[int], dtype: torch.dtype) -> nn.Parameter:
        return nn.Parameter(self.allocate(shape, dtype), requires_grad=False)


class Target(NamedTuple):
    """A tensor of the checkpoint, and how to write it into a layer's own parameters, in place."""

    name: str
    shape: tuple[int, ...]
    store: Callable[[Any], object]


class WeightedLayer(nn.Module):
    """`name` is the layer's path in the model."""

    def allocate(self, name: str, context: BuildContext) -> None:
        """Makes the parameters whose form depends on the layer's name, as quantization does."""

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        """`stored` has the names on offer, for a layer that checkpoints store in more than one way."""
        raise NotImplementedError


def weighted_layers(model: nn.Module) -> list[tuple[str, WeightedLayer]]:
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, WeightedLayer)]
