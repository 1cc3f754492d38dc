"""Where a step's inputs are kept: at fixed addresses, which a captured graph reads at every replay."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.runner.signature import Signature
from model_executor.step import ScheduledSequence, Sequel

_ALIGNMENT_WORDS = 64
Tables = Sequence[Sequence[int]]


class Shape(NamedTuple):
    """Of a step with its padding. In a decode graph, each sequence of the padding has a row too."""

    num_tokens: int
    num_seqs: int
    is_decode: bool = False


class InFlight(NamedTuple):
    """Tokens that the host has not seen yet, and whose they are."""

    token_ids: Tensor
    sequence_ids: list[int]

    def rows_and_sources(
        self, sequences: Sequence[ScheduledSequence], starts: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """The rows of a step that lack these tokens, and the index of each one's."""
        order = dict(zip(self.sequence_ids, itertools.count()))
        rows = [starts[index] for index, each in enumerate(sequences) if each.token_ids is None]
        return rows, [order[each.sequence_id] for each in sequences if each.token_ids is None]


class InputMemory:
    """One allocation of 32-bit words, with the block tables side by side at its end."""

    def __init__(self, signature: Signature, max_tokens: int, max_seqs: int, device: torch.device) -> None:
        paged = [table.blocks for table in signature.tables if table.block_size]
        inputs = sorted(signature.inputs, key=lambda each: each.name in paged)
        shapes = [(each.length(max_tokens, max_seqs), *each.other_sizes) for each in inputs]
        sizes = [
            math.prod(shape) * each.dtype.itemsize // 4 for each, shape in zip(inputs, shapes, strict=True)
        ]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT_WORDS for size in sizes)]
        self._words = torch.zeros(starts[-1], dtype=torch.int32, device=device)
        self._starts = {each.name: start for each, start in zip(inputs, starts, strict=False)}
        self.buffers = {
            each.name: self._words[start : start + size]
            .view(each.dtype)
            .view(shape)
            .detach()
            .fill_(each.padding)
            for each, shape, start, size in zip(inputs, shapes, starts, sizes, strict=False)
        }
        self._tables = signature.tables
        self._table_starts = [self._starts[name] for name in paged]
        self._table_width = shapes[-1][1] if paged else 0
        # The tables that each of the first rows holds.
        self._known: list[Tables] = []

    def write(
        self,
        sequences: Sequence[ScheduledSequence],
        shape: Shape,
        rope_positions: list[int] | None,
        in_flight: InFlight | None,
    ) -> None:
        """Padding gets the slot -1 and the length 0, so that it neither writes nor reads any state."""
        raise NotImplementedError

    def move_on(
        self, sequences: Sequence[ScheduledSequence], shape: Shape, sequel: Sequel, in_flight: InFlight
    ) -> bool:
        """Does what `write` would, but from what it last wrote. False, with nothing changed, if it cannot."""
        return False


def state_slots(sequences: Sequence[ScheduledSequence], starts: Sequence[int]) -> tuple[list[int], list[int]]:
    """The slot that each sequence reads, and the one that each token writes."""
    reads, writes = [], [-1] * starts[len(sequences)]
    for index, sequence in enumerate(sequences):
        assert sequence.slots is not None
        read, writes[starts[index + 1] - 1], snapshots = sequence.slots
        reads.append(read)
        for length, slot in snapshots:
            writes[starts[index] + length - 1 - sequence.start] = slot
    return reads, writes
