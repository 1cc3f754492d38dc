"""Token embeddings and the output projection, which may share their weights."""

from collections.abc import Container, Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.linear import Linear
from model_executor.models.spec import ModelSpec


class Embedding(WeightedLayer):
    def __init__(self, count: int, size: int, context: BuildContext) -> None:
        super().__init__()
        self.dtype = context.activation_dtype
        self.weight = context.parameter((count, size), context.weight_dtype)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight).to(self.dtype)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        yield Target(f"{name}.weight", tuple(self.weight.shape), self.weight.copy_)


class TiedEmbedding(nn.Module):
    """Reads rows of the output projection, in whichever layout that has."""

    def __init__(self, head: Linear, context: BuildContext) -> None:
        super().__init__()
        self.dtype = context.activation_dtype
        self.packed_rows = context.ops.kernel("packed_rows") if context.ops.panel_width else None
        # In a tuple, so that the head keeps its one name in the model.
        self.head = (head,)

    def forward(self, ids: Tensor) -> Tensor:
        (head,) = self.head
        if head.scales is not None:
            rows = head.quantized_rows(head.weight, head.scales, ids, head.in_features, *head.quantization)
            return rows.to(self.dtype)
        if self.packed_rows is not None:
            return self.packed_rows(head.weight, ids)
        return F.embedding(ids, head.weight).to(self.dtype)


def embedding_and_head(
    spec: ModelSpec, context: BuildContext, name: str = "embed_tokens"
) -> tuple[nn.Module, Linear]:
    """`name` is the embedding's attribute in the model; a tied head loads from there."""
    if spec.tie_embeddings:
        head = Linear(spec.hidden_size, {name: spec.vocab_size}, context)
        return TiedEmbedding(head, context), head
    return Embedding(spec.vocab_size, spec.hidden_size, context), Linear(
        spec.hidden_size, spec.vocab_size, context
    )
