"""The parts of a stage that hold weights, and how the checkpoint's tensors reach them."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from model_executor.checkpoint import CheckpointError
from model_executor.config import ShardConfig
from model_executor.formats.base import MatrixShape
from model_executor.formats.codes import in_floats
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.embedding import Embedding
from model_executor.layers.linear import Linear, Source
from model_executor.models.recipe.data import Json, Piece, Recipe

# Takes a box of a parameter, and where in the parameter that begins.
Write = Callable[[Any, Sequence[int]], object]


@dataclass(frozen=True)
class Named:
    """One of Transformers' parameters. All compare equal, so that layers that differ in no more are alike."""

    name: str = field(compare=False)
    recipe: Recipe = field(compare=False, repr=False)

    @property
    def size(self) -> list[int]:
        return self.recipe.shapes[self.name]

    def kept(self, dim: int, shard: ShardConfig) -> list[range]:
        """This rank's ranges of a dimension."""
        split, dim = self.recipe.splits.get(self.name), dim % len(self.size)
        if split is None or split.dim != dim:
            return [range(self.size[dim])]
        each = self.size[dim] // split.parts
        span = shard.span(each)
        return [range(part * each + span.start, part * each + span.stop) for part in range(split.parts)]

    def layers_in_checkpoint(self) -> list[str]:
        names = [piece.source for piece in self.recipe.pieces.get(self.name, ())]
        return [
            name.removesuffix(".weight") for name in names or [self.recipe.renamed.get(self.name, self.name)]
        ]

    def targets(self, stored: Container[str], write: Write, **limits: Any) -> Iterator[Target]:
        """In the checkpoint's pieces, unless the parameter is on offer as a trainer has it."""
        pieces = self.recipe.pieces.get(self.name, [])
        if not pieces or (self.name in stored and all(piece.source != self.name for piece in pieces)):
            yield Target(self.name, tuple(self.size), lambda x: write(x, [0] * len(self.size)), **limits)
            return
        for piece in pieces:
            yield Target(
                piece.source,
                tuple(piece.source_shape),
                functools.partial(_write_piece, write, piece),
                **limits,
            )


def _write_piece(write: Write, piece: Piece, source: Any) -> None:
    """A dimension that stacking added is left out of the box."""
    order = [dim for dim in piece.dims if dim >= 0]
    sizes = [piece.sizes[piece.dims.index(dim)] for dim in range(len(order))]
    box = source[
        tuple(slice(start, start + size) for start, size in zip(piece.source_start, sizes, strict=True))
    ]
    box = box if order == sorted(order) else box.permute(order)
    write(box.reshape(piece.sizes) if isinstance(box, Tensor) else box, piece.start)


def _spans(kept: Sequence[range], start: int, count: int, first: int = 0) -> list[tuple[range, int]]:
    """Of `count` features from `start` on, those that are kept, each range with its place among ours."""
    spans = []
    for rows in kept:
        low, high = max(rows.start, start), min(rows.stop, start + count)
        if low < high:
            spans.append((range(low - start, high - start), first + low - rows.start))
        first += len(rows)
    return spans


def _whole_rows(box: Any, depth: int, name: str) -> Any:
    if box.shape[-1] != depth:
        raise CheckpointError(
            f"the checkpoint has {name} in pieces that cut its inputs, which cannot be loaded"
        )
    return box


class Weight(WeightedLayer):
    """Any weight that no kernel of ours reads in a format of its own. `offset` is added to what is stored."""

    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        super().__init__()
        self.named, self.offset = Named(part["name"], recipe), part["offset"]
        self.kept = [self.named.kept(dim, context.shard) for dim in range(len(self.named.size))]
        dtype = torch.int64 if part["name"] in recipe.integers else torch.float32
        self.value = context.parameter([sum(map(len, ranges)) for ranges in self.kept] or [1], dtype)

    def forward(self) -> Tensor:
        return self.value if self.kept else self.value.view(())

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        return self.named.targets(stored, self._write, dtype=self.value.dtype)

    def _write(self, box: Tensor, start: Sequence[int]) -> None:
        box = in_floats(box)
        places = [(self.forward(), box.to(self.value.dtype) + self.offset if self.offset else box)]
        for dim, kept in enumerate(self.kept):
            places = [
                (ours.narrow(dim, first, len(rows)), theirs.narrow(dim, rows.start, len(rows)))
                for ours, theirs in places
                for rows, first in _spans(kept, start[dim], box.shape[dim])
            ]
        for ours, theirs in places:
            ours.copy_(theirs)


class ImportedEmbedding(Embedding):
    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        count, size = recipe.shapes[part["name"]]
        super().__init__(count, size, context, sharded=count >= recipe.head_features)
        self.named = Named(part["name"], recipe)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        return self.named.targets(stored, self._write, largest=self.largest)

    def stored_name(self, name: str) -> str:
        return self.named.layers_in_checkpoint()[0]

    def _write(self, box: Tensor, start: Sequence[int]) -> None:
        if self.matrix is not None:
            box = _whole_rows(box, self.whole_shape[1], self.named.name)
            self.matrix.store(box, _spans([self.span], start[0], box.shape[0]))
            return
        box = in_floats(box)
        for rows, first in _spans([self.span], start[0], len(box)):
            self.weight[first : first + len(rows), start[1] : start[1] + box.shape[1]] = box[
                rows.start : rows.stop
            ]


class ImportedLinear(Linear):
    def __init__(
        self, part: Json, recipe: Recipe, context: BuildContext, rows: list[range] | None = None
    ) -> None:
        """`rows` replace those that the recipe gives this rank."""
        weights, biases = ([Named(name, recipe) for name in part[key]] for key in ("weights", "biases"))
        outputs, inputs = (1, 0) if part["transposed"] else (0, 1)
        merged, total = [], 0
        for weight in weights:
            merged += [
                range(total + span.start, total + span.stop) for span in weight.kept(outputs, context.shard)
            ]
            total += weight.size[outputs]
        super().__init__(
            weights[0].size[inputs],
            total,
            context,
            bias=bool(biases),
            parts=part.get("parts", 1),
            balanced_parts=part.get("balanced_parts", 0),
            rows=rows or merged,
            columns=weights[0].kept(inputs, context.shard)[0],
        )
        self.weights, self.biases, self.transposed = weights, biases, part["transposed"]
        self.dtype = context.activation_dtype

    def stored_names(self, name: str) -> list[str]:
        return (
            [name]
            if name == "lm_head"
            else [each for weight in self.weights for each in weight.layers_in_checkpoint()]
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.dtype))

    def sources(self, name: str) -> Iterator[Source]:
        start = 0
        for weight in self.weights:
            size = weight.size[self.transposed]
            yield Source(weight.name.removesuffix(".weight"), size, _spans(self.rows, start, size))
            start += size

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        start = 0
        for index, weight in enumerate(self.weights):
            yield from weight.targets(
                stored, functools.partial(self._write_matrix, weight, start), largest=self.matrix.weight_limit
            )
            if self.biases:
                yield from self.biases[index].targets(stored, functools.partial(self._write_bias, start))
            start += weight.size[self.transposed]

    def _write_matrix(self, weight: Named, offset: int, box: Any, start: Sequence[int]) -> None:
        box = _whole_rows(box.T if self.transposed else box, self.whole_shape[1], weight.name)
        self.matrix.store(box, _spans(self.rows, offset + start[self.transposed], box.shape[0]))

    def _write_bias(self, offset: int, box: Tensor, start: Sequence[int]) -> None:
        self._store_bias(Source("", len(box), _spans(self.rows, offset + start[0], len(box))), box)


class RoutedLinear(WeightedLayer):
    """One projection of all experts."""

    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        super().__init__()
        self.named, self.transposed, self.dtype = (
            Named(part["name"], recipe),
            part["transposed"],
            context.activation_dtype,
        )
        outputs, inputs = (2, 1) if self.transposed else (1, 2)
        self.rows, (self.columns,) = (
            self.named.kept(outputs, context.shard),
            self.named.kept(inputs, context.shard),
        )
        self.depth = self.named.size[inputs]

    def allocate(self, name: str, context: BuildContext) -> None:
        shape = MatrixShape(sum(map(len, self.rows)), self.columns, stack=(self.named.size[0],))
        self.matrix = context.matrix(shape, self.named.layers_in_checkpoint())

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.matrix.routed(x.to(self.dtype), ids.long())

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        return self.named.targets(stored, self._write, largest=self.matrix.weight_limit)

    def _write(self, box: Any, start: Sequence[int]) -> None:
        for expert, matrix in enumerate(box if len(box.shape) == 3 else [box], start[0]):
            matrix = _whole_rows(matrix.T if self.transposed else matrix, self.depth, self.named.name)
            self.matrix.store(
                matrix, _spans(self.rows, start[1 + self.transposed], matrix.shape[0]), (expert,)
            )


def unsharded(context: BuildContext) -> BuildContext:
    """For what the recipe has divided already."""
    return replace(context, shard=ShardConfig())
