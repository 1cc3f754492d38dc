"""Latent attention, with the projection to keys and values absorbed into the queries and the results.

A key is `latent @ K.T`, so its product with a query is that of the latent with `query @ K`. Likewise the
weighted sum of latents is projected once, in place of every value. All heads then read one cached vector.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from model_executor.checkpoint import CheckpointError
from model_executor.formats.base import MatrixShape
from model_executor.formats.codes import in_floats
from model_executor.formats.floats import float_matrix
from model_executor.layers.attention import Heads, PagedAttention
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.models.recipe.data import Json, Recipe
from model_executor.models.recipe.weights import Named, unsharded


class LatentAttention(WeightedLayer):
    """The projection is kept in floating point, since half of it is transposed."""

    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        super().__init__()
        heads, self.named, self.dtype = (
            Heads(*part["heads"]),
            Named(part["name"], recipe),
            context.activation_dtype,
        )
        (self.rows,), self.key_size = self.named.kept(0, context.shard), part["key_size"]
        value_size, stack = len(self.rows) // heads.queries - self.key_size, (heads.queries,)
        self.absorb = float_matrix(MatrixShape(heads.value_dim, range(self.key_size), stack=stack), context)
        self.project = float_matrix(MatrixShape(value_size, range(heads.value_dim), stack=stack), context)
        self.attention = PagedAttention(heads, unsharded(context))
        self.head_numbers: Tensor
        self.register_buffer(
            "head_numbers", torch.arange(heads.queries, device=context.device), persistent=False
        )

    def forward(
        self, query: Tensor, shared: Tensor, latent: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        query, shared, latent = query.to(self.dtype), shared.to(self.dtype), latent.to(self.dtype)
        heads, shared_size = self.head_numbers.expand(query.shape[0], -1), shared.shape[1]
        absorbed = self.absorb.routed(query.narrow(2, 0, self.key_size), heads)
        rest = query.narrow(2, self.key_size, shared_size)
        attended = self.attention(rest, shared, latent, batch, cache, None, None, absorbed)
        return self.project.routed(attended.view(absorbed.shape), heads)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        return self.named.targets(stored, self._write, largest=self.project.weight_limit)

    def _write(self, box: Any, start: Sequence[int]) -> None:
        if list(box.shape) != self.named.size:
            raise CheckpointError(f"the checkpoint has {self.named.name} in pieces, which cannot be loaded")
        by_head = in_floats(box)[self.rows.start : self.rows.stop].unflatten(0, (len(self.head_numbers), -1))
        for head, rows in enumerate(by_head):
            for matrix, own in (self.absorb, rows[: self.key_size].T), (self.project, rows[self.key_size :]):
                matrix.store(own.contiguous(), [(range(len(own)), 0)], (head,))
