"""Turns a step's sequences into the inputs of the model, padded to the step's bucket."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.dispatcher import Bucket
from model_executor.runner.device_inputs import DeviceInputs
from model_executor.runner.host_inputs import HostInputs
from model_executor.runner.input_memory import InFlight, Shape
from model_executor.runner.signature import Signature
from model_executor.step import ScheduledSequence, Sequel


class InputBuffers:
    def __init__(
        self, signature: Signature, max_tokens: int, max_seqs: int, rows_of_seqs: int, device: torch.device
    ) -> None:
        """`rows_of_seqs` exceeds `max_seqs` if a decode graph does."""
        self._inputs, self._max_seqs = signature.inputs, max_seqs
        kind = HostInputs if device.type == "cpu" else DeviceInputs
        self._memory = kind(signature, max_tokens, rows_of_seqs, device)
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
        sequel: Sequel | None = None,
    ) -> list[Tensor]:
        """`rope_positions` are given where images make them differ from the positions in the cache."""
        shape = self._padded_shape(sequences, bucket)
        if not (sequel and self.in_flight and self._memory.move_on(sequences, shape, sequel, self.in_flight)):
            self._memory.write(sequences, shape, rope_positions, self.in_flight)
        if bucket is None or bucket.kind == "piecewise":
            return self._views(shape)
        if bucket not in self._graph_views:
            self._graph_views[bucket] = self._views(shape)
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

    def _padded_shape(self, sequences: Sequence[ScheduledSequence], bucket: Bucket | None) -> Shape:
        if bucket is None:
            return Shape(sum(each.num_tokens for each in sequences), len(sequences))
        if bucket.kind == "piecewise":
            return Shape(bucket.size, max(len(sequences), 1))
        if bucket.kind == "full":
            return Shape(bucket.size, min(bucket.size, self._max_seqs))
        return Shape(bucket.size, bucket.size, is_decode=True)

    def _views(self, shape: Shape) -> list[Tensor]:
        buffers = self._memory.buffers
        return [buffers[each.name][: each.length(shape.num_tokens, shape.num_seqs)] for each in self._inputs]
