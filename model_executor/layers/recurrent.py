"""Layers that keep one state for a whole sequence. `compilation.ops.recurrent` says what they compute."""

from torch import Tensor

from kv.specs import StateSpec, TensorSpec
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext, StatefulLayer


def _state_and_step(batch: Batch, cache: LayerCache) -> tuple[Tensor, ...]:
    return *cache.tensors, cache.block_tables, cache.slots, batch.query_starts, batch.seq_lens


class CausalConv(StatefulLayer):
    def __init__(
        self, channels: int, width: int, dilation: int, activation: str, context: BuildContext
    ) -> None:
        super().__init__()
        self.state = StateSpec((TensorSpec((max((width - 1) * dilation, 1), channels)),))
        self.conv_op, self.options = context.ops.kernel("conv"), (activation, dilation)

    def forward(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, batch: Batch, cache: LayerCache
    ) -> Tensor:
        # Allocated outside the op, so that its address is fixed for the graph that reads it.
        out = x.new_empty(x.shape)
        self.conv_op(x, taps, bias, *_state_and_step(batch, cache), out, *self.options)
        return out


class Scan(StatefulLayer):
    def __init__(
        self, heads: int, key_size: int, value_size: int, scale: float, normalize: bool, context: BuildContext
    ) -> None:
        super().__init__()
        self.state = StateSpec((TensorSpec((heads, key_size, value_size)),))
        self.scan_op, self.options = context.ops.kernel("scan"), (scale, normalize)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        rates: Tensor | None,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        out = value.new_empty(value.shape)
        self.scan_op(
            query, key, value, log_decay, beta, rates, *_state_and_step(batch, cache), out, *self.options
        )
        return out
