"""A mixture of experts: gated MLPs, of which a router picks a few for each token."""

import functools
from collections.abc import Container, Iterator

from torch import Tensor, nn

from model_executor.checkpoint import CheckpointError
from model_executor.formats.rounding import QuantizedMatrix
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.linear import Linear
from model_executor.layers.matrix import MatrixFormat
from model_executor.models.spec import ExpertsSpec, ModelSpec

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, context: BuildContext) -> None:
        super().__init__()
        self.gate = Linear(spec.hidden_size, experts.count, context)
        self.experts = Experts(spec, experts, context)
        self.shard = context.shard

    def forward(self, x: Tensor) -> Tensor:
        return self.shard.all_reduce(self.experts(x, self.gate(x)))


class Experts(WeightedLayer):
    """Routing is inside the op, so no shape in the graph depends on what the router picks."""

    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, context: BuildContext) -> None:
        super().__init__()
        self.sizes = (experts.count, spec.hidden_size, experts.intermediate_size)
        self.inner = context.shard.span(experts.intermediate_size)
        self.options = (experts.top_k, experts.renormalize, spec.activation)

    def allocate(self, name: str, context: BuildContext) -> None:
        count, hidden, _ = self.sizes
        names = (f"{name}.{index}.{projection}" for index in range(count) for projection in _PROJECTIONS)
        if len(schemes := set(map(context.scheme_of, names))) > 1:
            raise CheckpointError(f"the experts of {name} run as one op, so they must be quantized alike")
        scheme = schemes.pop()
        self.gate_up_format = MatrixFormat(2, len(self.inner), range(hidden), scheme)
        self.down_format = MatrixFormat(1, hidden, self.inner, scheme)
        self.gate_up_proj, self.gate_up_scales = self.gate_up_format.allocate(context, count)
        self.down_proj, self.down_scales = self.down_format.allocate(context, count)
        self.mix = context.ops.kernel("quantized_experts" if scheme else "mixture_of_experts")
        if scheme is not None:
            group = max(self.gate_up_format.group, self.down_format.group)
            self.quantization = (len(self.inner), scheme.bits, group)

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        if self.down_scales is None:
            return self.mix(x, router_logits, self.gate_up_proj, self.down_proj, *self.options)
        weights = (self.gate_up_proj, self.gate_up_scales, self.down_proj, self.down_scales)
        return self.mix(x, router_logits, *weights, *self.quantization, *self.options)

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        """A tensor for each expert, or the stacked ones that Transformers 5 has."""
        count, hidden, inner = self.sizes
        if f"{name}.gate_up_proj" in stored or f"{name}.down_proj" in stored:
            yield Target(f"{name}.gate_up_proj", (count, 2 * inner, hidden), self._store_gate_ups)
            yield Target(f"{name}.down_proj", (count, hidden, inner), self._store_downs)
            return
        for index in range(count):
            for part, projection in enumerate(_PROJECTIONS[:2]):
                store = functools.partial(self._store_part, index, part)
                yield Target(f"{name}.{index}.{projection}.weight", (inner, hidden), store)
            store = functools.partial(self._store_down, index)
            yield Target(f"{name}.{index}.down_proj.weight", (hidden, inner), store)

    def _store_gate_ups(self, stack: Tensor) -> None:
        for index, gate_up in enumerate(stack):
            for part, matrix in enumerate(gate_up.chunk(2)):
                self._store_part(index, part, matrix)

    def _store_downs(self, stack: Tensor) -> None:
        for index, matrix in enumerate(stack):
            self._store_down(index, matrix)

    def _store_part(self, index: int, part: int, matrix: Tensor | QuantizedMatrix) -> None:
        scales = None if self.gate_up_scales is None else self.gate_up_scales[index]
        first = part * len(self.inner)
        self.gate_up_format.store(matrix, self.inner, first, self.gate_up_proj[index], scales)

    def _store_down(self, index: int, matrix: Tensor | QuantizedMatrix) -> None:
        scales = None if self.down_scales is None else self.down_scales[index]
        self.down_format.store(matrix, range(matrix.shape[0]), 0, self.down_proj[index], scales)
