"""The gated feed-forward block."""

from torch import Tensor, nn

from model_executor.layers.context import BuildContext
from model_executor.layers.linear import Linear
from model_executor.models.spec import ModelSpec


class GatedMLP(nn.Module):
    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__()
        hidden, inner, bias = spec.hidden_size, spec.intermediate_size, spec.mlp_bias
        outputs = 2 * inner if spec.stored_merged else {"gate_proj": inner, "up_proj": inner}
        self.shard = context.shard
        gates = self.shard.span(inner)
        ups = range(inner + gates.start, inner + gates.stop)
        self.gate_up_proj = Linear(hidden, outputs, context, bias=bias, parts=2, rows=[gates, ups])
        self.down_proj = Linear(inner, hidden, context, bias=bias, columns=gates)
        self.activation = spec.activation
        self.gate = context.ops.gate_op(spec.activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.shard.all_reduce(self.down_proj(self.gate(self.gate_up_proj(x), self.activation)))
