"""The inputs of the compiled model: their names, their sizes, and how they reach the layers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from kv.specs import StateLayout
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


class Signature:
    """The arguments are the inputs that each step fills, and then every layer's state."""

    def __init__(self, layout: StateLayout, max_model_len: int) -> None:
        self.layout = layout
        self.inputs = [
            StepInput("token_ids", "tokens", torch.int64),
            StepInput("positions", "tokens", torch.int64),
            StepInput("query_starts", "query_starts", torch.int32),
            StepInput("seq_lens", "sequences", torch.int32),
        ]
        # The names of the slots and the block table, for each of the layout's tables.
        self.tables = [
            (f"slots_{table}", f"block_tables_{table}") for table in range(len(layout.block_sizes))
        ]
        for (slots, blocks), pool in zip(self.tables, layout.pools(0), strict=True):
            self.inputs.append(StepInput(slots, "tokens", torch.int64, padding=-1))
            self.inputs.append(StepInput(blocks, "sequences", torch.int32, (pool.blocks_for(max_model_len),)))
        self._names = [each.name for each in self.inputs]
        # For each layer, its number of tensors and its table's names.
        self._layers = [(len(layer.tensors), self.tables[layout.table_of(layer)]) for layer in layout.layers]

    def unpack(self, arguments: Sequence[Tensor]) -> tuple[Batch, list[LayerCache]]:
        named = {name: arguments[index] for index, name in enumerate(self._names)}
        caches, first = [], len(named)
        for count, (slots, blocks) in self._layers:
            caches.append(LayerCache(tuple(arguments[first : first + count]), named[slots], named[blocks]))
            first += count
        return Batch(*[named[name] for name in Batch._fields]), caches


class FlatModel(nn.Module):
    """The model as the compiler takes it, with nothing but tensors for arguments."""

    def __init__(self, model: CausalLM, signature: Signature, needed_rows: Tensor | None) -> None:
        super().__init__()
        self.model, self.signature = model, signature
        # The model does not read it, but a pass may.
        self.register_buffer("needed_rows", needed_rows)

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.model(*self.signature.unpack(arguments))
