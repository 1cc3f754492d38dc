"""Writes a step's inputs for the CPU."""

import array
import itertools
from collections.abc import Sequence

import torch

from kv.specs import FROM_ZERO
from model_executor.runner.input_memory import InFlight, InputMemory, Shape, state_slots
from model_executor.runner.signature import Signature
from model_executor.step import ScheduledSequence


class HostInputs(InputMemory):
    """It avoids numpy: the model has just emptied the processor's caches, so each call would be slow."""

    def __init__(self, signature: Signature, max_tokens: int, max_seqs: int, device: torch.device) -> None:
        super().__init__(signature, max_tokens, max_seqs, device)
        self._memory = {name: x.numpy().reshape(-1).data for name, x in self.buffers.items()}
        self._word_memory, self._known = self._words.numpy().data, [()] * max_seqs

    def write(
        self,
        sequences: Sequence[ScheduledSequence],
        shape: Shape,
        rope_positions: list[int] | None,
        in_flight: InFlight | None,
    ) -> None:
        token_ids = [token_id for sequence in sequences for token_id in sequence.token_ids or (0,)]
        if len(token_ids) == len(sequences):
            positions, owners = [sequence.start for sequence in sequences], sequences
            starts, lengths = list(range(len(sequences) + 1)), [position + 1 for position in positions]
        else:
            spans = [range(each.start, each.start + each.num_tokens) for each in sequences]
            positions = list(itertools.chain.from_iterable(spans))
            owners = list(itertools.chain.from_iterable(map(itertools.repeat, sequences, map(len, spans))))
            starts, lengths = [0, *itertools.accumulate(map(len, spans))], [span.stop for span in spans]
        if in_flight:
            for row, source in zip(*in_flight.rows_and_sources(sequences, starts), strict=True):
                token_ids[row] = int(in_flight.token_ids[source])

        padding, empty_seqs = shape.num_tokens - len(token_ids), shape.num_seqs - len(sequences)
        starts += range(len(starts), shape.num_seqs + 1) if shape.is_decode else starts[-1:] * empty_seqs
        values = {
            "token_ids": token_ids + [0] * padding,
            "positions": (rope_positions or positions) + [0] * padding,
            "query_starts": starts,
            "seq_lens": lengths + [0] * empty_seqs,
        }
        for index, (slots_name, blocks_name, size) in enumerate(self._tables):
            if size is None:
                reads, slots = state_slots(sequences, starts)
                values[blocks_name] = reads + [FROM_ZERO] * empty_seqs
            else:
                slots = [
                    owner.block_tables[index][at // size] * size + at % size
                    for owner, at in zip(owners, positions, strict=True)
                ]
            values[slots_name] = slots + [-1] * padding
        for name, numbers in values.items():
            memory = self._memory[name]
            memory[: len(numbers)] = array.array(memory.format, numbers)
        self._write_tables(sequences)

    def _write_tables(self, sequences: Sequence[ScheduledSequence]) -> None:
        for row, sequence in enumerate(sequences):
            if sequence.block_tables is not self._known[row]:
                self._known[row] = ()  # in case this is interrupted
                for start, blocks in zip(self._table_starts, sequence.block_tables, strict=True):
                    first = start + row * self._table_width
                    self._word_memory[first : first + len(blocks)] = array.array("i", blocks)
                self._known[row] = sequence.block_tables
