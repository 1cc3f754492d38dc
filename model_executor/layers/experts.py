"""A mixture of experts: gated MLPs, of which a router picks a few for each token."""

import torch
from torch import Tensor, nn

from model_executor.layers.context import BuildContext, WeightedLayer, Weights
from model_executor.layers.linear import Linear, matrix_shape, store_matrix
from model_executor.models.spec import ExpertsSpec, ModelSpec


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, context: BuildContext) -> None:
        super().__init__()
        self.gate = Linear(spec.hidden_size, experts.count, context)
        self.experts = Experts(spec, experts, context)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class Experts(WeightedLayer):
    """Routing is inside the op, so no shape in the graph depends on what the router picks."""

    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, context: BuildContext) -> None:
        super().__init__()
        self.sizes = count, hidden, inner = experts.count, spec.hidden_size, experts.intermediate_size
        self.options = (experts.top_k, experts.renormalize, spec.activation)
        self.mix = context.ops.kernel("mixture_of_experts")
        dtype = context.weight_dtype
        self.gate_up_proj = context.parameter((count, *matrix_shape(2, inner, hidden, context)), dtype)
        self.down_proj = context.parameter((count, *matrix_shape(1, hidden, inner, context)), dtype)

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        return self.mix(x, router_logits, self.gate_up_proj, self.down_proj, *self.options)

    def load(self, weights: Weights, name: str) -> None:
        """Takes a tensor for each expert, or the stacked ones that Transformers 5 can save."""
        count, hidden, inner = self.sizes

        def of_expert(index: int, projection: str, *shape: int) -> Tensor:
            return weights.get(f"{name}.{index}.{projection}.weight", shape)

        if f"{name}.gate_up_proj" in weights:
            gate_ups = iter(weights.get(f"{name}.gate_up_proj", (count, 2 * inner, hidden)))
            downs = iter(weights.get(f"{name}.down_proj", (count, hidden, inner)))
        else:
            gate_ups = (
                torch.cat([of_expert(index, half, inner, hidden) for half in ("gate_proj", "up_proj")])
                for index in range(count)
            )
            downs = (of_expert(index, "down_proj", hidden, inner) for index in range(count))
        for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            store_matrix(gate_up, self.gate_up_proj[index])
            store_matrix(down, self.down_proj[index])
