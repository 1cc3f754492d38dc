"""The inputs of the compiled model: their names, their sizes, and how they reach the layers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from kv.layout import StateLayout
from model_executor.layers.batch import Batch, LayerCache
from model_executor.models.base import CausalLM


class StepInput(NamedTuple):
    name: str
    # What its first size counts. There is one more of query_starts than of sequences.
    dim: Literal["tokens", "sequences", "query_starts"]
    dtype: torch.dtype
    other_sizes: tuple[int, ...] = ()
    # What it holds in a step that touches no state.
    padding: int = 0

    def padded(self, num_tokens: int, num_seqs: int, device: torch.device) -> Tensor:
        shape = (self.length(num_tokens, num_seqs), *self.other_sizes)
        return torch.full(shape, self.padding, dtype=self.dtype, device=device)

    def length(self, num_tokens: int, num_seqs: int) -> int:
        return {"tokens": num_tokens, "sequences": num_seqs, "query_starts": num_seqs + 1}[self.dim]


def received_input(model: CausalLM, dtype: torch.dtype) -> StepInput | None:
    """Of a pipeline stage after the first."""
    return (
        StepInput("received", "tokens", dtype, (model.received_features,))
        if model.received_features
        else None
    )


class TableInputs(NamedTuple):
    slots: str
    blocks: str
    block_size: int | None


class Signature:
    """The arguments are the inputs that each step fills, and then the tensors of the layout."""

    def __init__(self, layout: StateLayout, max_model_len: int, received: StepInput | None = None) -> None:
        self.layout, self.receives = layout, received is not None
        self.inputs = [
            StepInput("token_ids", "tokens", torch.int64),
            StepInput("positions", "tokens", torch.int64),
            StepInput("query_starts", "query_starts", torch.int32),
            StepInput("seq_lens", "sequences", torch.int32),
        ]
        pools = [pool for pool in layout.pools(0) for _ in pool.reaches]
        self.tables = [
            TableInputs(f"slots_{table}", f"block_tables_{table}", pool.block_size)
            for table, pool in enumerate(pools)
        ]
        for (slots, blocks, _), pool in zip(self.tables, pools, strict=True):
            self.inputs.append(StepInput(slots, "tokens", torch.int64, padding=-1))
            self.inputs.append(StepInput(blocks, "sequences", torch.int32, (pool.blocks_for(max_model_len),)))
        self.inputs += [received] if received else []
        self._names = [each.name for each in self.inputs]
        # For each layer, where its tensors are among the arguments, and its table's names.
        self._layers = [
            (len(self.inputs) + tensors.start, len(self.inputs) + tensors.stop, *self.tables[table][:2])
            for table, tensors in layout.places
        ]

    def argument_names(self) -> list[str]:
        names = self._names + ["recurrent_state"] * len(self.layout.tensors)
        for first, end, *_ in self._layers:
            if end - first == 2:
                names[first:end] = "key_cache", "value_cache"
        return names

    def unpack(self, arguments: Sequence[Tensor]) -> tuple[Batch, list[LayerCache]]:
        named = {name: arguments[index] for index, name in enumerate(self._names)}
        caches = [
            LayerCache(tuple(arguments[first:end]), named[slots], named[blocks])
            for first, end, slots, blocks in self._layers
        ]
        return Batch(*[named[name] for name in Batch._fields]), caches


class FlatModel(nn.Module):
    """The model as the compiler takes it, with nothing but tensors for arguments."""

    def __init__(self, model: CausalLM, signature: Signature, needed_rows: Tensor | None) -> None:
        super().__init__()
        self.model, self.signature = model, signature
        # The model does not read it, but a pass may.
        self.register_buffer("needed_rows", needed_rows)

    def forward(self, *arguments: Tensor) -> Tensor:
        received = [arguments[len(self.signature.inputs) - 1]] if self.signature.receives else []
        return self.model(*self.signature.unpack(arguments), *received)
