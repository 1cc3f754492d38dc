"""Writes a step's inputs for a GPU, with one upload whose size does not depend on the sequences' lengths."""

import itertools
import operator
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kv.specs import FROM_ZERO
from model_executor.runner.input_memory import InFlight, InputMemory, Shape, Tables, state_slots
from model_executor.runner.signature import Signature
from model_executor.sampling.transfer import int32_array, upload_into
from model_executor.step import ScheduledSequence, Sequel, count_kept


class _Message:
    """Words of the inputs and their places, for steps of one shape. Its views are made once: each is slow."""

    def __init__(
        self, inputs: dict[str, tuple[int, Tensor]], shape: Shape, num_blocks: int, device: torch.device
    ) -> None:
        """`inputs` has the first word of each, and the part that a step of this shape fills."""
        self.shape, self.token_ids = shape, inputs["token_ids"][1]
        places = [np.arange(first, first + part.nbytes // 4) for first, part in inputs.values()]
        count = sum(map(len, places)) + num_blocks
        # Three lists of indices and the places, of two words each, and then the words.
        sizes = [6 * shape.num_seqs, 2 * count, count]
        self._host = np.zeros(sum(sizes), np.int32)
        indices, all_places, words = np.split(self._host, np.cumsum(sizes[:2]))
        self.indices = indices.view(np.int64).reshape(3, -1)
        *values, self._blocks = np.split(words, np.cumsum([len(each) for each in places]))
        self.values = {
            name: own.view(f"i{inputs[name][1].itemsize}") for name, own in zip(inputs, values, strict=True)
        }
        all_places.view(np.int64)[: count - num_blocks] = np.concatenate(places)
        self._block_places = all_places.view(np.int64)[count - num_blocks :]
        # Room that no block needs writes the first of the query starts again, which is always 0.
        self._block_places[:] = self._spare_place = inputs["query_starts"][0]
        self.num_blocks, self._num_written = num_blocks, 0
        # Views of what `count_up` changes, and their length.
        self._counted: tuple[int, list[np.ndarray]] = -1, []
        with torch.inference_mode(False):
            self._there = torch.empty(len(self._host), dtype=torch.int32, device=device)
            indices_there, places_there, self._words_there = self._there.split_with_sizes(sizes)
            self.indices_there = indices_there.view(torch.int64).view(3, -1)
            self._places_there = places_there.view(torch.int64)

    def upload(self, block_places: list[int], blocks: list[int]) -> None:
        count = self._num_written = max(self._num_written, len(blocks))
        spare = count - len(blocks)
        struct.pack_into(f"{count}q", self._block_places.data, 0, *block_places, *[self._spare_place] * spare)
        struct.pack_into(f"{count}i", self._blocks.data, 0, *blocks, *[0] * spare)
        self._num_written = len(blocks)
        upload_into(self._there, self._host)

    def write_to(self, words: Tensor) -> None:
        words.index_copy_(0, self._places_there, self._words_there)

    def count_up(self, num_rows: int) -> None:
        """Takes the first rows to the next position, and to the next slot."""
        if self._counted[0] != num_rows:
            fixed = ("token_ids", "query_starts")
            self._counted = (
                num_rows,
                [own[:num_rows] for name, own in self.values.items() if name not in fixed],
            )
        for values in self._counted[1]:
            values += 1

    def take_all(self, in_flight: InFlight) -> None:
        """Its tokens are those of the first rows, in their order."""
        count = len(in_flight.sequence_ids)
        (self.token_ids if count == self.shape.num_tokens else self.token_ids[:count]).copy_(
            in_flight.token_ids
        )


class DeviceInputs(InputMemory):
    """Python reads a few fields of each sequence, and only the tables that changed. NumPy does the rest."""

    def __init__(self, signature: Signature, max_tokens: int, max_seqs: int, device: torch.device) -> None:
        super().__init__(signature, max_tokens, max_seqs, device)
        num_tables, first = len(self._table_starts), min(self._table_starts, default=len(self._words))
        stride = (len(self._words) - first) // max(num_tables, 1)
        shape = (num_tables, max_seqs, self._table_width)
        self._all_tables = self._words.as_strided(shape, (stride, self._table_width, 1), first)
        self._block_size = next((table.block_size for table in self._tables if table.block_size), 1)
        whole = [
            each for each in signature.inputs if self._starts[each.name] < first and each.name != "received"
        ]
        # Those of 64 bits come first, which aligns them.
        self._uploaded = sorted(whole, key=lambda each: -each.dtype.itemsize)
        self._counting = np.arange(max(max_tokens, max_seqs) + 1)
        # The last that was sent for a decode graph, and for any other step.
        self._messages: dict[bool, _Message] = {}
        self._sequence_ids: list[int] = []
        # Those of the last step, if a sequel can move on from it. Slots of state do not just count up.
        self._decoded: Sequence[ScheduledSequence] | None = None
        # No row holds more blocks than this.
        self._longest_table = 0
        # For each row, the block of its first token, and for each table a slot there less its position.
        self._blocks_written = np.zeros(max_seqs, np.int32)
        self._slot_offsets = np.zeros((num_tables, max_seqs), np.int64)

    def write(
        self,
        sequences: Sequence[ScheduledSequence],
        shape: Shape,
        rope_positions: list[int] | None,
        in_flight: InFlight | None,
    ) -> None:
        known, self._known, self._decoded = self._known, [], None  # in case this is interrupted
        sequence_ids = [each.sequence_id for each in sequences]
        tables = [each.block_tables for each in sequences]
        chunks = [each.token_ids for each in sequences]
        moves = self._rows_before(sequence_ids, len(known))
        known = [*known, *[()] * (len(tables) - len(known))]
        if moves:
            known = [known[row] for row in moves]
            for cached in (self._blocks_written, self._slot_offsets):
                cached[..., : len(moves)] = cached[..., moves]
        block_places, blocks = self._table_changes(tables, known)
        message = self._message_for(shape, len(blocks))
        has_tokens = any(chunks)
        starts = self._fill(message, sequences, tables, chunks if has_tokens else [], rope_positions)

        # In most steps every token is in flight, and the sequences are in the order that they had.
        is_repeat = in_flight and in_flight.sequence_ids == sequence_ids and not has_tokens
        rows: list[int] = []
        sources: list[int] = []
        if in_flight and not is_repeat:
            rows, sources = in_flight.rows_and_sources(sequences, starts.tolist())
        for number, indices in enumerate((moves, rows, sources)):
            if indices:
                message.indices[number, : len(indices)] = indices
        message.upload(block_places, blocks)
        if moves:
            used = self._all_tables[:, :, : self._longest_table]
            used[:, : len(moves)] = used.index_select(1, message.indices_there[0, : len(moves)])
        message.write_to(self._words)
        if in_flight and is_repeat:
            message.take_all(in_flight)
        elif in_flight and rows:
            rows_there, sources_there = message.indices_there[1:, : len(rows)]
            message.token_ids.index_copy_(0, rows_there, in_flight.token_ids.index_select(0, sources_there))
        self._known, self._sequence_ids = tables, sequence_ids
        if shape.is_decode and rope_positions is None and len(self._tables) == len(self._table_starts):
            self._decoded = sequences

    def move_on(
        self, sequences: Sequence[ScheduledSequence], shape: Shape, sequel: Sequel, in_flight: InFlight
    ) -> bool:
        if sequel.before is not self._decoded or (message := self._messages[True]).shape != shape:
            return False
        known, self._known, self._decoded = self._known, [], None  # in case this is interrupted
        message.count_up(len(sequences))
        places, words, size = [], [], self._block_size
        for index, table in enumerate(self._tables):
            slots, start = message.values[table.slots].data, self._table_starts[index]
            for row in sequel.new_blocks:
                blocks = sequences[row].block_tables[index]
                slots[row] = blocks[sequences[row].start // size] * size
                for at in range(len(known[row][index]), len(blocks)):
                    places.append(start + row * self._table_width + at)
                    words.append(blocks[at])
                    self._longest_table = max(self._longest_table, at + 1)
        for row in sequel.new_blocks:
            known[row] = sequences[row].block_tables
        message.upload(places, words)
        message.write_to(self._words)
        message.take_all(in_flight)
        self._known, self._decoded = known, sequences
        return True

    def _rows_before(self, sequence_ids: list[int], num_known: int) -> list[int]:
        """Where each sequence's tables are, or its own row if nowhere. Empty if none has to move."""
        if not self._table_starts or sequence_ids == self._sequence_ids[: len(sequence_ids)]:
            return []
        row_of = dict(zip(self._sequence_ids, range(num_known), strict=False))
        rows = [row_of.get(each, row) for row, each in enumerate(sequence_ids)]
        return [] if rows == list(range(len(rows))) else rows

    def _table_changes(self, tables: list[Tables], known: list[Tables]) -> tuple[list[int], list[int]]:
        """The places of the words that differ, and their new values."""
        places: list[int] = []
        words: list[int] = []
        for row in itertools.compress(itertools.count(), map(operator.is_not, tables, known)):
            self._blocks_written[row] = -1
            for index, blocks in enumerate(tables[row]):
                before = known[row][index] if known[row] else ()
                kept = count_kept(blocks, before)
                start = self._table_starts[index] + row * self._table_width
                places.extend(range(start + kept, start + len(blocks)))
                words.extend(blocks[kept:])
                if len(blocks) > self._longest_table:
                    self._longest_table = len(blocks)
        return places, words

    def _message_for(self, shape: Shape, num_blocks: int) -> _Message:
        """There is room for a new block in every table, so that decoding keeps one message."""
        num_blocks = max(num_blocks, shape.num_seqs * len(self._table_starts))
        last = self._messages.get(shape.is_decode)
        if last is None or last.shape != shape or last.num_blocks != num_blocks:
            inputs = {
                each.name: (self._starts[each.name], self.buffers[each.name][: each.length(*shape[:2])])
                for each in self._uploaded
            }
            last = self._messages[shape.is_decode] = _Message(inputs, shape, num_blocks, self._words.device)
        return last

    def _fill(
        self,
        message: _Message,
        sequences: Sequence[ScheduledSequence],
        tables: list[Tables],
        chunks: list[list[int] | None],
        rope_positions: list[int] | None,
    ) -> np.ndarray:
        """Returns the query starts. Without `chunks`, every token is in flight."""
        values, firsts = message.values, int32_array([each.start for each in sequences])
        token_ids = [token_id for chunk in chunks for token_id in chunk or (0,)]
        offsets = self._offsets_at(firsts, tables)
        if len(token_ids) <= len(sequences):
            positions, starts, lengths = firsts, self._counting[: len(sequences) + 1], firsts + 1
        else:
            assert not message.shape.is_decode
            counts = int32_array([len(chunk) if chunk else 1 for chunk in chunks])
            starts, lengths = np.concatenate([[0], counts.cumsum()]), firsts + counts
            positions = (firsts - starts[:-1]).repeat(counts) + self._counting[: len(token_ids)]
            offsets = offsets.repeat(counts, axis=1)
            for row in np.flatnonzero(counts > 1).tolist():
                own = slice(starts[row], starts[row + 1])
                indices = positions[own] // self._block_size
                for index, blocks in enumerate(tables[row]):
                    reached = np.asarray(blocks[indices[0] : indices[-1] + 1])
                    offsets[index, own] = (reached[indices - indices[0]] - indices) * self._block_size

        _pad(values["token_ids"], token_ids, 0)
        _pad(values["positions"], rope_positions or positions, 0)
        _pad(values["seq_lens"], lengths, 0)
        if message.shape.is_decode:
            values["query_starts"][:] = self._counting[: message.shape.num_seqs + 1]
        else:
            _pad(values["query_starts"], starts, starts[-1])
        for index, (slots_name, blocks_name, size) in enumerate(self._tables):
            if size is None:
                reads, writes = state_slots(sequences, starts.tolist())
                _pad(values[blocks_name], reads, FROM_ZERO)
                _pad(values[slots_name], writes, -1)
            else:
                _pad(values[slots_name], positions + offsets[index], -1)
        return starts

    def _offsets_at(self, positions: np.ndarray, tables: list[Tables]) -> np.ndarray:
        """A table is read only where a row has gone on to another block: each read misses the caches."""
        indices, written = positions // self._block_size, self._blocks_written[: len(positions)]
        (rows,) = (indices != written).nonzero()
        for row, index in zip(rows.tolist(), indices[rows].tolist(), strict=True):
            for number, blocks in enumerate(tables[row]):
                self._slot_offsets[number, row] = (blocks[index] - index) * self._block_size
        written[:] = indices
        return self._slot_offsets[:, : len(positions)]


def _pad(whole: np.ndarray, values: np.ndarray | list[int], padding: int) -> None:
    if len(values):
        whole[: len(values)] = values
    if len(values) < len(whole):
        whole[len(values) :] = padding
