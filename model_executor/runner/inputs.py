"""Turns a step's sequences into the inputs of the model, padded to the step's bucket."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.dispatcher import Bucket
from kv.specs import FROM_ZERO
from model_executor.runner.input_memory import InFlight, input_memory
from model_executor.runner.signature import Signature
from model_executor.step import ScheduledSequence


class InputBuffers:
    def __init__(
        self, signature: Signature, max_tokens: int, max_seqs: int, rows_of_seqs: int, device: torch.device
    ) -> None:
        """`rows_of_seqs` exceeds `max_seqs` if a decode graph does."""
        self._inputs, self._tables, self._max_seqs = signature.inputs, signature.tables, max_seqs
        self._memory = input_memory(signature, max_tokens, rows_of_seqs, device)
        self._graph_views: dict[Bucket, list[Tensor]] = {}
        # For each token, whether its row of the output will be read.
        self.needed_rows = np.ones(max_tokens, dtype=bool)
        self._needs_every_row = True
        # Those of each sequence that the head reads.
        self.rows_read: Literal["first", "last", "all"] = "last"
        # What the step before has left on the device.
        self.in_flight: InFlight | None = None

    def fill(
        self,
        sequences: Sequence[ScheduledSequence],
        bucket: Bucket | None,
        rope_positions: list[int] | None = None,
    ) -> list[Tensor]:
        """Padding gets the slot -1 and the length 0, so that it neither writes nor reads any state.

        `rope_positions` are given where images make them differ from the positions in the cache.
        """
        chunks = [sequence.token_ids or (0,) for sequence in sequences]
        token_ids = list(itertools.chain.from_iterable(chunks))
        if one_row_each := len(token_ids) == len(sequences):
            positions, owners = [sequence.start for sequence in sequences], sequences
            starts, lengths = list(range(len(sequences) + 1)), [position + 1 for position in positions]
        else:
            spans = [range(each.start, each.start + each.num_tokens) for each in sequences]
            positions = list(itertools.chain.from_iterable(spans))
            owners = list(itertools.chain.from_iterable(map(itertools.repeat, sequences, map(len, spans))))
            starts, lengths = [0, *itertools.accumulate(map(len, spans))], [span.stop for span in spans]

        num_tokens, num_seqs = self._padded_shape(len(token_ids), len(sequences), bucket)
        padding, empty_seqs = num_tokens - len(token_ids), num_seqs - len(sequences)
        is_decode = bucket is not None and bucket.kind == "full_decode"
        assert one_row_each or not is_decode
        starts += range(len(starts), num_seqs + 1) if is_decode else starts[-1:] * empty_seqs
        values = {
            "token_ids": token_ids + [0] * padding,
            "positions": (rope_positions or positions) + [0] * padding,
            "query_starts": starts,
            "seq_lens": lengths + [0] * empty_seqs,
        }
        for index, (slots_name, blocks_name, size) in enumerate(self._tables):
            if size is None:
                reads, slots = _state_slots(sequences, starts, len(token_ids))
                values[blocks_name] = reads + [FROM_ZERO] * empty_seqs
            else:
                slots = [
                    owner.block_tables[index][at // size] * size + at % size
                    for owner, at in zip(owners, positions, strict=True)
                ]
            values[slots_name] = slots + [-1] * padding
        self._memory.write(values, sequences, self.in_flight)

        if bucket is None or bucket.kind == "piecewise":
            return self._views(num_tokens, num_seqs)
        if bucket not in self._graph_views:
            self._graph_views[bucket] = self._views(num_tokens, num_seqs)
        return self._graph_views[bucket]

    @property
    def received(self) -> Tensor:
        """Where a pipeline stage after the first finds its rows. `fill` leaves it alone."""
        return self._memory.buffers["received"]

    def mark_needed_rows(self, sequences: Sequence[ScheduledSequence], all_rows: bool) -> None:
        if not self._needs_every_row:
            self.needed_rows[:], self._needs_every_row = True, True
        row = int(self.rows_read == "first")
        for sequence in () if all_rows or self.rows_read == "all" else sequences:
            count = len(sequence.token_ids) if sequence.token_ids else 1
            if count > 1 and sequence.prompt_logprobs is None:
                self._needs_every_row = False
                self.needed_rows[row : row + count - 1] = False
            row += count

    def _padded_shape(self, num_tokens: int, num_seqs: int, bucket: Bucket | None) -> tuple[int, int]:
        if bucket is None:
            return num_tokens, num_seqs
        if bucket.kind == "piecewise":
            return bucket.size, max(num_seqs, 1)
        return bucket.size, min(bucket.size, self._max_seqs) if bucket.kind == "full" else bucket.size

    def _views(self, num_tokens: int, num_seqs: int) -> list[Tensor]:
        buffers = self._memory.buffers
        return [buffers[each.name][: each.length(num_tokens, num_seqs)] for each in self._inputs]


def _state_slots(
    sequences: Sequence[ScheduledSequence], starts: Sequence[int], num_tokens: int
) -> tuple[list[int], list[int]]:
    """The slot that each sequence reads, and the one that each token writes."""
    reads, writes = [], [-1] * num_tokens
    for index, sequence in enumerate(sequences):
        assert sequence.slots is not None
        read, writes[starts[index + 1] - 1], snapshots = sequence.slots
        reads.append(read)
        for length, slot in snapshots:
            writes[starts[index] + length - 1 - sequence.start] = slot
    return reads, writes
