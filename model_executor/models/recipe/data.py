"""A recipe: an imported model's layers, the ops between them and the source of each weight, as plain data."""

import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from model_executor.models.pooling.spec import Encoder

Json = dict[str, Any]
_FILE, _CONSTANTS = "recipe.json", "constants.safetensors"


class Statement(NamedTuple):
    """A call of an ATen op, of a function of `program`, or with "part" of one of the stage's parts."""

    op: str
    args: list[Any]
    kwargs: Json
    # In the body's file, or 0.
    line: int


class Body(NamedTuple):
    """A function. Its values are numbered: the inputs, and then each statement's result."""

    num_inputs: int
    statements: list[Statement]
    outputs: list[int]
    file: str


class Stage(NamedTuple):
    """A body with weights of its own. The outputs of all stages are numbered in order."""

    body: int
    inputs: list[int]
    parts: list[Json]


class Split(NamedTuple):
    """Each of `parts` equal slices of dimension `dim` is divided among the ranks."""

    dim: int
    parts: int


class Piece(NamedTuple):
    """A box of a stored tensor, and its place in a parameter."""

    source: str
    source_shape: list[int]
    source_start: list[int]
    # For each dimension of the parameter, the source's, or -1 for one that stacking added.
    dims: list[int]
    sizes: list[int]
    start: list[int]

    def transposed(self, first: int, second: int) -> Self:
        order = list(range(len(self.dims)))
        order[first], order[second] = order[second], order[first]
        dims, sizes, start = ([each[at] for at in order] for each in (self.dims, self.sizes, self.start))
        return self._replace(dims=dims, sizes=sizes, start=start)

    def unsqueezed(self, dim: int) -> Self:
        added = ((self.dims, -1), (self.sizes, 1), (self.start, 0))
        dims, sizes, start = (_edited(each, dim, value, 0) for each, value in added)
        return self._replace(dims=dims, sizes=sizes, start=start)

    def moved(self, dim: int, by: int) -> Self:
        return self._replace(start=_edited(self.start, dim, self.start[dim] + by))

    def cut(self, dim: int, start: int, size: int) -> Self | None:
        """What of it lies in a slice of the parameter, placed within that slice."""
        low, high = max(start, self.start[dim]), min(start + size, self.start[dim] + self.sizes[dim])
        if low >= high:
            return None
        origin, at = self.source_start, self.dims[dim]
        return self._replace(
            source_start=origin if at < 0 else _edited(origin, at, origin[at] + low - self.start[dim]),
            sizes=_edited(self.sizes, dim, high - low),
            start=_edited(self.start, dim, low - start),
        )


def _edited(values: list[int], at: int, value: int, replaced: int = 1) -> list[int]:
    return [*values[:at], value, *values[at + replaced :]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe:
    """Weights go by the names of Transformers' parameters."""

    architecture: str
    # The longest sequence for which it was proved.
    context: int
    hidden_size: int
    bodies: list[Body]
    # They end in the hidden state, of which `head` makes logits. `tail` is whatever else then follows.
    # A pooling model has an empty head, and its `tail` takes a text's pooled state.
    stages: list[Stage]
    # The stage with which each of the model's layers begins.
    layer_starts: list[int]
    # For each output of a stage, the shape of a token's row, or None unless it is a tensor of floats.
    row_shapes: list[list[int] | None]
    head: Json
    softcap: float
    tail: Stage | None
    # Each makes the cosines and sines of a rotation from the positions.
    tables: list[Stage]
    constants: dict[str, Tensor]
    shapes: dict[str, list[int]]
    integers: list[str]
    splits: dict[str, Split]
    tied: dict[str, str]
    # The checkpoint's name for a weight, or the pieces that it has of it; and its tensors that nothing reads.
    renamed: dict[str, str]
    pieces: dict[str, list[Piece]]
    idle: list[str]
    # The checksum of each traced file outside Transformers.
    sources: dict[str, str]
    encoder: Encoder | None = None

    @property
    def head_features(self) -> int:
        if self.encoder:
            return self.encoder.vocab_size
        return self.shapes[self.head["weights"][0]][self.head["transposed"]]

    def parts(self, kind: str) -> Iterator[Json]:
        return (part for stage in self.stages for part in stage.parts if part["kind"] == kind)

    def outputs_before(self, stage: int) -> int:
        return sum(len(self.bodies[each.body].outputs) for each in self.stages[:stage])

    def crossing(self, stage: int) -> list[int]:
        """The outputs of earlier stages that this one and the later ones read."""
        count = self.outputs_before(stage)
        return sorted({number for each in self.stages[stage:] for number in each.inputs if number < count})

    def program_text(self) -> str:
        """All that shapes the compiled code."""
        bodies = [body._replace(file="") for body in self.bodies]
        constants = [(name, str(x.dtype), x.shape) for name, x in self.constants.items()]
        return json.dumps(
            [bodies, self.stages, self.head, self.tail, self.tables, self.shapes, self.splits, constants]
        )

    def write(self, folder: Path) -> None:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        (folder / _CONSTANTS).write_bytes(save(fields.pop("constants")))
        (folder / _FILE).write_text(json.dumps(fields))

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = json.loads((folder / _FILE).read_bytes())
        bodies = (Body(*body) for body in fields["bodies"])
        fields.update(
            bodies=[
                body._replace(statements=[Statement(*each) for each in body.statements]) for body in bodies
            ],
            stages=[Stage(*stage) for stage in fields["stages"]],
            tables=[Stage(*stage) for stage in fields["tables"]],
            tail=fields["tail"] and Stage(*fields["tail"]),
            encoder=fields["encoder"] and Encoder(*fields["encoder"]),
            splits={name: Split(*split) for name, split in fields["splits"].items()},
            pieces={name: [Piece(*each) for each in pieces] for name, pieces in fields["pieces"].items()},
        )
        return cls(**fields, constants=dict(sorted(load((folder / _CONSTANTS).read_bytes()).items())))


def encode(value: Any) -> Any:
    """An argument as JSON. A reference to a value is {"value": its number}."""
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, torch.dtype | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return dict(value) if isinstance(value, dict) else value
