"""The gated feed-forward block."""

from torch import Tensor, nn

from model_executor.layers.context import BuildContext
from model_executor.layers.linear import Linear


class GatedMLP(nn.Module):
    """With `stored_merged`, the checkpoint has gate_up_proj and not its parts."""

    def __init__(
        self,
        hidden: int,
        inner: int,
        activation: str,
        context: BuildContext,
        *,
        bias: bool = False,
        stored_merged: bool = False,
    ) -> None:
        super().__init__()
        outputs = 2 * inner if stored_merged else {"gate_proj": inner, "up_proj": inner}
        self.all_reduce = context.all_reduce
        gates = context.shard.span(inner)
        ups = range(inner + gates.start, inner + gates.stop)
        self.gate_up_proj = Linear(hidden, outputs, context, bias=bias, parts=2, rows=[gates, ups])
        self.down_proj = Linear(inner, hidden, context, bias=bias, columns=gates)
        self.activation = activation
        self.gate = context.ops.gate_op(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.all_reduce(self.down_proj(self.gate(self.gate_up_proj(x), self.activation)))
