"""Token embeddings and the output projection, which may share their weights."""

from collections.abc import Container, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.formats.base import Matrix, MatrixShape
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.linear import Linear


class _Lookup(nn.Module):
    """Rows of a table. Of `shared` rows, each rank holds a part, and gives zeros for the rest."""

    def __init__(self, context: BuildContext, shared: int | None) -> None:
        super().__init__()
        self.dtype, self.all_reduce, shard = context.activation_dtype, context.all_reduce, context.shard
        self.is_whole = shared is None or shard.size == 1
        if shared is not None and not self.is_whole:
            span = shard.vocabulary_span(shared)
            self.last_row = len(span) - 1
            # Tensors, so that the compiled code is the same for every rank.
            first_held, first_given = span.start, shard.rank * len(span)
            self.first_held = nn.Buffer(torch.tensor([first_held], device=context.device), persistent=False)
            # A token that two ranks hold is the earlier one's to give.
            self.first_given = nn.Buffer(torch.tensor([first_given], device=context.device), persistent=False)

    def rows(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, ids: Tensor) -> Tensor:
        if self.is_whole:
            return self.rows(ids)
        local = ids - self.first_held
        given = (ids >= self.first_given) & (local <= self.last_row)
        return self.all_reduce(torch.where(given[:, None], self.rows(local.clamp(0, self.last_row)), 0))


class Embedding(_Lookup, WeightedLayer):
    def __init__(self, count: int, size: int, context: BuildContext, *, sharded: bool = False) -> None:
        super().__init__(context, count if sharded else None)
        self.whole_shape = (count, size)
        self.span = context.shard.vocabulary_span(count) if sharded else range(count)
        self.matrix: Matrix | None = None

    def stored_name(self, name: str) -> str:
        return name

    def allocate(self, name: str, context: BuildContext) -> None:
        if context.has_table_formats:
            shape = MatrixShape(len(self.span), range(self.whole_shape[1]))
            self.matrix = context.matrix(shape, [self.stored_name(name)])
        else:
            self.weight = context.parameter((len(self.span), self.whole_shape[1]), context.weight_dtype)

    @property
    def largest(self) -> float | None:
        return None if self.matrix is None else self.matrix.weight_limit

    def rows(self, ids: Tensor) -> Tensor:
        return (F.embedding(ids, self.weight) if self.matrix is None else self.matrix.rows(ids)).to(
            self.dtype
        )

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        yield Target(f"{name}.weight", self.whole_shape, self._store, self.largest)

    def _store(self, table: Any) -> None:
        if self.matrix is None:
            self.weight.copy_(table[self.span.start : self.span.stop])
        else:
            self.matrix.store(table, [(self.span, 0)])


class TiedEmbedding(_Lookup):
    """Reads rows of the output projection, in whichever layout that has."""

    def __init__(self, head: Linear, context: BuildContext) -> None:
        super().__init__(context, head.whole_shape[0])
        # In a tuple, so that the head keeps its one name in the model.
        self.head = (head,)

    def rows(self, ids: Tensor) -> Tensor:
        return self.head[0].matrix.rows(ids).to(self.dtype)


def embedding_and_head(
    count: int, size: int, context: BuildContext, *, tied: bool, name: str = "embed_tokens"
) -> tuple[nn.Module, Linear]:
    """`name` is the embedding's attribute in the model; a tied head loads from there."""
    rows = [context.shard.vocabulary_span(count)]
    if tied:
        head = Linear(size, {name: count}, context, rows=rows)
        return TiedEmbedding(head, context), head
    return Embedding(count, size, context, sharded=True), Linear(size, count, context, rows=rows)
