"""The persistent input buffers: a captured graph reads the same addresses at every replay."""

import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.dispatcher import Bucket
from model_executor.runner.signature import Signature
from model_executor.sampling.transfer import upload
from model_executor.step import ScheduledSequence


class InputBuffers:
    def __init__(
        self, signature: Signature, max_tokens: int, max_seqs: int, rows_of_seqs: int, device: torch.device
    ) -> None:
        """`rows_of_seqs` exceeds `max_seqs` if a decode graph does."""
        self._inputs, self._max_seqs, self._device = signature.inputs, max_seqs, device
        self._tables = list(zip(signature.tables, signature.layout.block_sizes, strict=True))
        self._buffers = {each.name: each.padded(max_tokens, rows_of_seqs, device) for each in self._inputs}
        self._arrays = {name: x.numpy() for name, x in self._buffers.items() if device.type == "cpu"}
        self._memory = {name: values.reshape(-1).data for name, values in self._arrays.items()}
        self._graph_views: dict[Bucket, list[Tensor]] = {}
        # For each token, whether its row of the output will be read.
        self.needed_rows = np.ones(max_tokens, dtype=bool)

    def fill(self, sequences: Sequence[ScheduledSequence], bucket: Bucket | None) -> list[Tensor]:
        """Padding gets the slot -1 and the length 0, so that it neither writes nor reads any state."""
        if self._memory and bucket in self._graph_views and bucket.kind == "full_decode":
            self._fill_decode(sequences, bucket.size)
            return self._graph_views[bucket]
        token_ids: list[int] = []
        spans, starts = [], [0]
        for sequence in sequences:
            token_ids += sequence.token_ids or [0]
            spans.append(range(sequence.start, sequence.start + sequence.num_tokens))
            starts.append(len(token_ids))

        num_tokens, num_seqs = self._padded_shape(len(token_ids), len(sequences), bucket)
        padding, empty_seqs = num_tokens - len(token_ids), num_seqs - len(sequences)
        one_row_each = bucket is not None and bucket.kind == "full_decode"
        starts += range(len(starts), num_seqs + 1) if one_row_each else starts[-1:] * empty_seqs
        self._write("token_ids", token_ids + [0] * padding)
        self._write("positions", [position for span in spans for position in span] + [0] * padding)
        self._write("query_starts", starts)
        self._write("seq_lens", [span.stop for span in spans] + [0] * empty_seqs)
        for index, ((slots_name, tables_name), size) in enumerate(self._tables):
            owned = [sequence.block_tables[index] for sequence in sequences]
            slots, tables = [], np.zeros((len(owned), max(map(len, owned), default=0)), np.int32)
            for table, blocks, span in zip(tables, owned, spans, strict=True):
                table[: len(blocks)] = blocks
                slots += (
                    [blocks[at // size] * size + at % size for at in span] if size else blocks * len(span)
                )
            self._write(slots_name, slots + [-1] * padding)
            self._write(tables_name, tables)
        if bucket is None or bucket.kind == "piecewise":
            return self._views(num_tokens, num_seqs)
        if bucket not in self._graph_views:
            self._graph_views[bucket] = self._views(num_tokens, num_seqs)
        return self._graph_views[bucket]

    def fill_in_flight(
        self, sequences: Sequence[ScheduledSequence], sampled: Tensor, order: Mapping[int, int]
    ) -> None:
        """Copies tokens that the host has not seen yet. `order` has each sequence's index in `sampled`."""
        pairs, row = [], 0
        for sequence in sequences:
            if sequence.token_ids is None:
                pairs.append((row, order[sequence.sequence_id]))
            row += sequence.num_tokens
        if pairs:
            rows, sources = upload(pairs, np.int64, self._device).unbind(1)
            self._buffers["token_ids"].index_copy_(0, rows, sampled.index_select(0, sources))

    def mark_needed_rows(self, sequences: Sequence[ScheduledSequence], all_rows: bool) -> None:
        needed, row = self.needed_rows.data, 0
        for sequence in sequences:
            end = row + sequence.num_tokens
            if end - row > 1:
                self.needed_rows[row:end] = all_rows or sequence.prompt_logprobs is not None
            needed[end - 1] = True
            row = end

    def _fill_decode(self, sequences: Sequence[ScheduledSequence], rows: int) -> None:
        """As `fill`, without numpy: the model has just emptied the processor's caches, so calls are slow."""
        memory, padding = self._memory, range(len(sequences), rows)
        token_ids, positions = memory["token_ids"], memory["positions"]
        starts, lengths = memory["query_starts"], memory["seq_lens"]
        for row, sequence in enumerate(sequences):
            token_ids[row] = sequence.token_ids[0] if sequence.token_ids else 0
            positions[row], starts[row + 1], lengths[row] = sequence.start, row + 1, sequence.start + 1
        for row in padding:
            token_ids[row], positions[row], starts[row + 1], lengths[row] = 0, 0, row + 1, 0
        for index, ((slots_name, tables_name), size) in enumerate(self._tables):
            slots, tables = memory[slots_name], memory[tables_name]
            width = len(tables) // len(lengths)
            for row, sequence in enumerate(sequences):
                at, blocks = sequence.start, sequence.block_tables[index]
                slots[row] = blocks[at // size] * size + at % size if size else blocks[0]
                tables[row * width : row * width + len(blocks)] = array.array("i", blocks)
            for row in padding:
                slots[row] = -1

    def _padded_shape(self, num_tokens: int, num_seqs: int, bucket: Bucket | None) -> tuple[int, int]:
        if bucket is None:
            return num_tokens, num_seqs
        seqs = {
            "piecewise": max(num_seqs, 1),
            "full": min(bucket.size, self._max_seqs),
            "full_decode": bucket.size,
        }
        return bucket.size, seqs[bucket.kind]

    def _write(self, name: str, values: list[int] | np.ndarray) -> None:
        region = slice(len(values)) if isinstance(values, list) else tuple(map(slice, values.shape))
        if self._arrays:
            self._arrays[name][region] = values
        else:
            # Torch lends pinned memory again only after the copy, so the next step may be staged at once.
            staging = torch.as_tensor(values, dtype=self._buffers[name].dtype).pin_memory()
            self._buffers[name][region].copy_(staging, non_blocking=True)

    def _views(self, num_tokens: int, num_seqs: int) -> list[Tensor]:
        return [self._buffers[each.name][: each.length(num_tokens, num_seqs)] for each in self._inputs]
