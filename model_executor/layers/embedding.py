"""Token embeddings and the output projection, which may share their weights."""

import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.layers.context import BuildContext, WeightedLayer, Weights
from model_executor.layers.linear import Linear
from model_executor.models.spec import ModelSpec


class Embedding(WeightedLayer):
    def __init__(self, count: int, size: int, context: BuildContext) -> None:
        super().__init__()
        self.dtype = context.activation_dtype
        self.weight = context.parameter((count, size), context.weight_dtype)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight).to(self.dtype)

    def load(self, weights: Weights, name: str) -> None:
        self.weight.copy_(weights.get(f"{name}.weight", tuple(self.weight.shape)))


class TiedEmbedding(nn.Module):
    """Reads rows of the output projection, in whichever layout that has."""

    def __init__(self, head: Linear, context: BuildContext) -> None:
        super().__init__()
        self.dtype = context.activation_dtype
        self.packed_rows = context.ops.kernel("packed_rows") if context.ops.panel_width else None
        self.weight = head.weight

    def forward(self, ids: Tensor) -> Tensor:
        if self.packed_rows is not None:
            return self.packed_rows(self.weight, ids)
        return F.embedding(ids, self.weight).to(self.dtype)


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
