"""Where a step's inputs are kept: at fixed addresses, which a captured graph reads at every replay."""

import array
import itertools
import math
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_executor.runner.signature import Signature
from model_executor.sampling.transfer import upload
from model_executor.step import ScheduledSequence

_ALIGNMENT_WORDS = 64
_TOKEN_IDS = operator.attrgetter("token_ids")
Tables = Sequence[Sequence[int]]


class InFlight(NamedTuple):
    """Tokens that the host has not seen yet, and each sequence's index among them."""

    token_ids: Tensor
    order: Mapping[int, int]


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
        self._table_starts = [self._starts[name] for name in paged]
        self._table_width = shapes[-1][1] if paged else 0
        # The tables that each of the first rows holds.
        self._known: list[Tables] = []

    def write(
        self,
        values: Mapping[str, list[int]],
        sequences: Sequence[ScheduledSequence],
        in_flight: InFlight | None,
    ) -> None:
        """`values` has the beginning of every input but the block tables."""
        raise NotImplementedError


class HostInputs(InputMemory):
    """It avoids numpy: the model has just emptied the processor's caches, so each call would be slow."""

    def __init__(self, signature: Signature, max_tokens: int, max_seqs: int, device: torch.device) -> None:
        super().__init__(signature, max_tokens, max_seqs, device)
        self._memory = {name: x.numpy().reshape(-1).data for name, x in self.buffers.items()}
        self._word_memory, self._known = self._words.numpy().data, [()] * max_seqs

    def write(
        self,
        values: Mapping[str, list[int]],
        sequences: Sequence[ScheduledSequence],
        in_flight: InFlight | None,
    ) -> None:
        for name, numbers in values.items():
            memory = self._memory[name]
            memory[: len(numbers)] = array.array(memory.format, numbers)
        for row, sequence in enumerate(sequences):
            if sequence.block_tables is not self._known[row]:
                for start, blocks in zip(self._table_starts, sequence.block_tables, strict=True):
                    first = start + row * self._table_width
                    self._word_memory[first : first + len(blocks)] = array.array("i", blocks)
                self._known[row] = sequence.block_tables
        if in_flight:
            for row, source in zip(*_rows_in_flight(sequences, values, in_flight), strict=True):
                self._memory["token_ids"][row] = int(in_flight.token_ids[source])


class DeviceInputs(InputMemory):
    """A step uploads one list of changes, whose length does not depend on how long the sequences are."""

    def __init__(self, signature: Signature, max_tokens: int, max_seqs: int, device: torch.device) -> None:
        super().__init__(signature, max_tokens, max_seqs, device)
        first = min(self._table_starts, default=len(self._words))
        stride = (len(self._words) - first) // max(len(self._table_starts), 1)
        shape = (len(self._table_starts), max_seqs, self._table_width)
        self._all_tables = self._words.as_strided(shape, (stride, self._table_width, 1), first)
        self._sequence_ids: list[int] = []
        # No row holds more blocks than this.
        self._longest_table = 0

    def write(
        self,
        values: Mapping[str, list[int]],
        sequences: Sequence[ScheduledSequence],
        in_flight: InFlight | None,
    ) -> None:
        known, self._known = self._known, []  # in case this is interrupted
        sequence_ids, tables = (
            [each.sequence_id for each in sequences],
            [each.block_tables for each in sequences],
        )
        moves = self._rows_before(sequence_ids, len(known))
        before: Sequence[Tables] = (
            [known[row] if row < len(known) else () for row in moves] if moves else known
        )
        changes = [
            (self._starts[name], _packed("q" if self.buffers[name].itemsize == 8 else "i", numbers))
            for name, numbers in values.items()
        ]
        before = [*before, *[()] * (len(tables) - len(before))]
        for row in itertools.compress(itertools.count(), map(operator.is_not, tables, before)):
            changes += self._table_changes(row, tables[row], before[row])
        # In most steps every token is in flight, and the sequences are in the order that they had.
        is_repeat = (
            in_flight
            and not any(map(_TOKEN_IDS, sequences))
            and list(map(in_flight.order.get, sequence_ids)) == list(range(len(sequences)))
        )
        rows, sources = (
            _rows_in_flight(sequences, values, in_flight) if in_flight and not is_repeat else ([], [])
        )

        counts = np.array([len(part) // 4 for _, part in changes])
        ends = counts.cumsum()
        places = (np.array([start for start, _ in changes]) + counts - ends).repeat(counts) + np.arange(
            ends[-1]
        )
        parts = [places.tobytes(), _packed("q", moves + rows + sources), *(part for _, part in changes)]
        message = np.frombuffer(bytearray().join([*parts, bytes(len(places) % 2 * 4)]), np.int64)
        sizes = [len(places), len(moves), len(rows), len(sources), -(-len(places) // 2)]
        places_there, moves_there, rows_there, sources_there, words_there = upload(
            message, np.int64, self._words.device
        ).split_with_sizes(sizes)
        if moves:
            used = self._all_tables[:, :, : self._longest_table]
            used[:, : len(moves)] = used.index_select(1, moves_there)
        self._words.index_copy_(0, places_there, words_there.view(torch.int32)[: len(places)])
        if in_flight and is_repeat:
            self.buffers["token_ids"][: len(sequences)].copy_(in_flight.token_ids[: len(sequences)])
        elif in_flight and rows:
            self.buffers["token_ids"].index_copy_(
                0, rows_there, in_flight.token_ids.index_select(0, sources_there)
            )
        self._known, self._sequence_ids = tables, sequence_ids

    def _rows_before(self, sequence_ids: list[int], num_known: int) -> list[int]:
        """Where each sequence's tables are, or its own row if nowhere. Empty if none has to move."""
        if not self._table_starts or sequence_ids == self._sequence_ids[: len(sequence_ids)]:
            return []
        row_of = dict(zip(self._sequence_ids, range(num_known), strict=False))
        rows = [row_of.get(each, row) for row, each in enumerate(sequence_ids)]
        return [] if rows == list(range(len(rows))) else rows

    def _table_changes(self, row: int, new: Tables, old: Tables) -> list[tuple[int, bytes]]:
        changes = []
        for start, blocks, before in zip(self._table_starts, new, old or [()] * len(new), strict=True):
            kept = len(before) if blocks[: len(before)] == before else 0
            changes.append(
                (start + row * self._table_width + kept, array.array("i", blocks[kept:]).tobytes())
            )
            self._longest_table = max(self._longest_table, len(blocks))
        return changes


def _packed(code: str, numbers: list[int]) -> bytes:
    """Three times as fast as an array."""
    return struct.pack(f"{len(numbers)}{code}", *numbers)


def _rows_in_flight(
    sequences: Sequence[ScheduledSequence], values: Mapping[str, list[int]], in_flight: InFlight
) -> tuple[list[int], list[int]]:
    """The rows whose tokens are still on the device, and where those are."""
    starts, order = values["query_starts"], in_flight.order
    rows = [starts[index] for index, each in enumerate(sequences) if each.token_ids is None]
    return rows, [order[each.sequence_id] for each in sequences if each.token_ids is None]


def input_memory(signature: Signature, max_tokens: int, max_seqs: int, device: torch.device) -> InputMemory:
    return (HostInputs if device.type == "cpu" else DeviceInputs)(signature, max_tokens, max_seqs, device)
