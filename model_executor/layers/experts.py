"""A mixture of experts: gated MLPs, of which a router picks a few for each token."""

import functools
from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor, nn

from model_executor.checkpoint import CheckpointError
from model_executor.formats.base import MatrixShape
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.linear import Linear

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Experts(WeightedLayer):
    """Routing is inside the op, so no shape in the graph depends on what the router picks."""

    def __init__(
        self, count: int, hidden: int, inner: int, top_k: int, renormalize: bool, activation: str
    ) -> None:
        super().__init__()
        self.sizes, self.routing = (count, hidden, inner), (top_k, renormalize, activation)

    def allocate(self, name: str, context: BuildContext) -> None:
        count, hidden, inner = self.sizes
        self.inner = context.shard.span(inner)
        gates, ups, downs = ([f"{name}.{index}.{each}" for index in range(count)] for each in _PROJECTIONS)
        self.gate_up = context.matrix(
            MatrixShape(2 * len(self.inner), range(hidden), 2, stack=(count,)), gates + ups
        )
        self.down = context.matrix(MatrixShape(hidden, self.inner, stack=(count,)), downs)
        if type(self.down) is not type(self.gate_up):
            raise CheckpointError(
                f"{gates[0]} and {downs[0]} run as one op, so both or neither must be quantized"
            )

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        return self.gate_up.mix(x, router_logits, self.down, *self.routing)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        """A tensor for each expert, or the stacked ones that Transformers 5 has."""
        count, hidden, inner = self.sizes
        largest = self.gate_up.weight_limit
        if f"{name}.gate_up_proj" in stored or f"{name}.down_proj" in stored:
            stacks = {"gate_up_proj": ((2 * inner, hidden), (0, 1)), "down_proj": ((hidden, inner), (2,))}
            for key, (shape, parts) in stacks.items():
                store = functools.partial(self._store_stack, parts)
                yield Target(f"{name}.{key}", (count, *shape), store, largest)
            return
        for index in range(count):
            for part, shape in enumerate([(inner, hidden), (inner, hidden), (hidden, inner)]):
                store = functools.partial(self._store, index, part)
                yield Target(f"{name}.{index}.{_PROJECTIONS[part]}.weight", shape, store, largest)

    def _store_stack(self, parts: tuple[int, ...], stack: Tensor) -> None:
        for index, joined in enumerate(stack):
            for part, matrix in zip(parts, joined.chunk(len(parts)), strict=True):
                self._store(index, part, matrix)

    def _store(self, index: int, part: int, matrix: Any) -> None:
        if _PROJECTIONS[part] == "down_proj":
            self.down.store(matrix, [(range(self.down.features), 0)], (index,))
        else:
            self.gate_up.store(matrix, [(self.inner, part * len(self.inner))], (index,))


class MixtureOfExperts(nn.Module):
    def __init__(self, experts: Experts, context: BuildContext) -> None:
        super().__init__()
        count, hidden, _ = experts.sizes
        self.gate = Linear(hidden, count, context)
        self.experts, self.all_reduce = experts, context.all_reduce

    def forward(self, x: Tensor) -> Tensor:
        return self.all_reduce(self.experts(x, self.gate(x)))
