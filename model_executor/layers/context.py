"""What layers are told when they are built, and what they declare: their weights and their state."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kv.layout import StateLayout
from kv.specs import KeyValueFormat, StateSpec
from model_executor.checkpoint import CheckpointError
from model_executor.config import ShardConfig
from model_executor.distributed.collectives import ALL_REDUCE
from model_executor.formats.base import FormatOf, Matrix, MatrixShape, Storage
from model_executor.formats.floats import float_matrix
from model_executor.formats.merged import MergedMatrix
from model_executor.layers.image_rows import ImageBuffers
from model_executor.layers.rope_spec import RopeSpec


@dataclass(frozen=True, kw_only=True)
class BuildContext(Storage):
    max_model_len: int
    kv_format: KeyValueFormat
    format_of: FormatOf | None = None
    # Whether `format_of` speaks of embeddings too.
    has_table_formats: bool = False
    # For each attention layer, whether 8 bits are too few for its keys.
    key_outliers: tuple[bool, ...] = ()
    shard: ShardConfig = field(default_factory=ShardConfig)
    rope_tables: dict[RopeSpec, Tensor] = field(default_factory=dict)
    # Without them, a model is built for text alone.
    images: ImageBuffers | None = None
    tower_multiplies_in_int16: bool = False

    @property
    def all_reduce(self) -> Callable[[Tensor], Tensor]:
        """Sums a tensor over the ranks."""
        return _unchanged if self.shard.size == 1 else ALL_REDUCE

    def without_memory(self) -> "BuildContext":
        """For the whole of a model that is cut into stages."""
        meta, shard = torch.device("meta"), replace(self.shard, stage=0, partition=())
        images = self.images and self.images.like(meta)
        return replace(self, device=meta, allocate=_on_meta, shard=shard, rope_tables={}, images=images)

    def matrix(self, shape: MatrixShape, names: Sequence[str], sizes: Sequence[int] = ()) -> Matrix:
        """Room for the checkpoint's matrices of these names. Given their `sizes`, formats may differ."""
        chosen = [(self.format_of(name) if self.format_of else None) or float_matrix for name in names]
        formats = dict(zip(chosen, names, strict=True))
        if len(formats) > 1 and len(sizes) == len(names):
            return MergedMatrix(shape, self, list(zip(chosen, sizes, strict=True)))
        if len(formats) > 1:
            raise CheckpointError(
                f"{' and '.join(formats.values())} run as one op, so they must be quantized alike"
            )
        # Rounding the output projection's rows too would add half to the error.
        storage = replace(self, multiplies_in_bfloat=False) if "lm_head" in names else self
        return chosen[0](shape, storage)


def _on_meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _unchanged(x: Tensor) -> Tensor:
    return x


class Target(NamedTuple):
    """A tensor of the checkpoint, and how to write it into a layer's own parameters, in place."""

    name: str
    shape: tuple[int, ...]
    store: Callable[[Any], object]
    # The largest magnitude that it can keep. By default, what the types of the layer's own parameters can.
    largest: float | None = None
    # Given where it is kept in another type than the engine's weights.
    dtype: torch.dtype | None = None
    # False if it is read as floats, whatever config.json says of layers with such names.
    may_be_quantized: bool = True


class WeightedLayer(nn.Module):
    """`name` is the layer's path in the model."""

    def allocate(self, name: str, context: BuildContext) -> None:
        """Makes the parameters whose form depends on the layer's name, as quantization does."""

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        """`stored` has the names on offer, for a layer that checkpoints store in more than one way."""
        raise NotImplementedError


def weighted_layers(model: nn.Module) -> list[tuple[str, WeightedLayer]]:
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, WeightedLayer)]


class StatefulLayer(nn.Module):
    """Keeps tensors between steps. The model's `forward` gets a `LayerCache` for each, in module order.

    A new sequence may be given a block that still holds another's state, and so may one behind a window.
    """

    state: StateSpec


def stateful_layers(model: nn.Module) -> dict[str, StatefulLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, StatefulLayer)}


def state_layout(model: nn.Module) -> StateLayout:
    own = stateful_layers(model)
    if (whole := getattr(model, "whole", model)) is model:
        return StateLayout(tuple(layer.state for layer in own.values()))
    every = stateful_layers(whole)
    held = tuple(number for number, name in enumerate(every) if name in own)
    return StateLayout(tuple(layer.state for layer in every.values()), held=held)
