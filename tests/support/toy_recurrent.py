"""A model with recurrent layers, in one file: each keeps a decaying sum of its inputs."""

import torch
from torch import Tensor, nn

from compilation.ops import define_op, find_kernel
from kv.specs import FROM_ROW_BEFORE, FROM_ZERO, StateSpec, TensorSpec
from model_executor.layers.context import StatefulLayer
from model_executor.models.llama import Llama


def decaying_sum(
    x: Tensor, sums: Tensor, read_slots: Tensor, write_slots: Tensor, query_starts: Tensor, out: Tensor
) -> None:
    out.zero_()
    for (read,), start, end in zip(read_slots.tolist(), query_starts, query_starts[1:], strict=False):
        if read != FROM_ROW_BEFORE:
            total = 0 if read == FROM_ZERO else sums[read]
        for row in range(start, end):
            out[row] = total = x[row] + 0.5 * total
            if write_slots[row] >= 0:
                sums[write_slots[row]] = total


define_op(decaying_sum, lambda *_: None, mutated=("sums", "out"))


class DecayingSum(StatefulLayer):
    def __init__(self, size):
        super().__init__()
        self.state = StateSpec((TensorSpec((size,)),))
        self.scan = find_kernel("decaying_sum", "reference")

    def forward(self, x, batch, cache):
        out = torch.empty_like(x)
        self.scan(x, *cache.tensors, cache.block_tables, cache.slots, batch.query_starts, out)
        return out


class Hybrid(Llama):
    """Llama, with a decaying sum before its first layer and after its last."""

    def __init__(self, spec, context):
        super().__init__(spec, context)
        self.before, self.after = DecayingSum(spec.hidden_size), DecayingSum(spec.hidden_size)

    def forward(self, batch, caches):
        *attention, before, after = caches
        x = self.before(self.embed(batch.token_ids), batch, before)
        for layer, cache in zip(self.layers, attention, strict=True):
            x = layer(x, batch, cache)
        return self.norm(self.after(x, batch, after))


class Recurrent(Llama):
    """No attention at all."""

    def __init__(self, spec, context):
        super().__init__(spec, context)
        self.layers = nn.ModuleList(DecayingSum(spec.hidden_size) for _ in range(2))
