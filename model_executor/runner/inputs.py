"""The persistent input buffers: a captured graph reads the same addresses at every replay."""

import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.dispatcher import Bucket
from model_executor.layers.batch import Batch
from model_executor.sampling.transfer import upload
from model_executor.step import ScheduledSequence


class InputBuffers:
    def __init__(
        self,
        max_tokens: int,
        max_seqs: int,
        rows_of_seqs: int,
        max_blocks: int,
        block_size: int,
        device: torch.device,
    ) -> None:
        """`rows_of_seqs` exceeds `max_seqs` if a decode graph does."""
        self._max_seqs, self._block_size, self._device = max_seqs, block_size, device
        self._buffers = Batch(
            token_ids=torch.zeros(max_tokens, dtype=torch.int64, device=device),
            positions=torch.zeros(max_tokens, dtype=torch.int64, device=device),
            slots=torch.zeros(max_tokens, dtype=torch.int64, device=device),
            block_tables=torch.zeros(rows_of_seqs, max_blocks, dtype=torch.int32, device=device),
            query_starts=torch.zeros(rows_of_seqs + 1, dtype=torch.int32, device=device),
            seq_lens=torch.zeros(rows_of_seqs, dtype=torch.int32, device=device),
        )
        self._arrays = [buffer.numpy() for buffer in self._buffers] if device.type == "cpu" else None
        self._memory = [values.reshape(-1).data for values in self._arrays or ()]
        self._graph_views: dict[Bucket, Batch] = {}

    def fill(self, sequences: Sequence[ScheduledSequence], bucket: Bucket | None) -> Batch:
        """Padding gets the slot -1 and the length 0, so that it neither writes nor reads the cache."""
        if self._memory and bucket in self._graph_views and bucket.kind == "full_decode":
            self._fill_decode(sequences, bucket.size)
            return self._graph_views[bucket]
        block_size = self._block_size
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, lengths = [0], []
        tables = np.zeros((len(sequences), max((len(s.block_ids) for s in sequences), default=0)), np.int32)
        for table, sequence in zip(tables, sequences, strict=True):
            blocks, new = sequence.block_ids, range(sequence.start, sequence.start + sequence.num_tokens)
            token_ids += sequence.token_ids or [0]
            positions += new
            slots += [blocks[position // block_size] * block_size + position % block_size for position in new]
            starts.append(len(token_ids))
            lengths.append(new.stop)
            table[: len(blocks)] = blocks

        num_tokens, num_seqs = self._padded_shape(len(token_ids), len(sequences), bucket)
        padding, empty_seqs = num_tokens - len(token_ids), num_seqs - len(sequences)
        one_row_each = bucket is not None and bucket.kind == "full_decode"
        starts += range(len(starts), num_seqs + 1) if one_row_each else starts[-1:] * empty_seqs
        zeros = [0] * padding
        self._write(
            [
                token_ids + zeros,
                positions + zeros,
                slots + [-1] * padding,
                tables,
                starts,
                lengths + [0] * empty_seqs,
            ]
        )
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
            self._buffers.token_ids.index_copy_(0, rows, sampled.index_select(0, sources))

    def _fill_decode(self, sequences: Sequence[ScheduledSequence], rows: int) -> None:
        """As `fill`, without numpy: the model has just emptied the processor's caches, so calls are slow."""
        token_ids, positions, slots, tables, starts, lengths = self._memory
        block_size, width = self._block_size, len(tables) // len(lengths)
        for row, sequence in enumerate(sequences):
            position, blocks = sequence.start, sequence.block_ids
            token_ids[row] = sequence.token_ids[0] if sequence.token_ids else 0
            positions[row], starts[row + 1], lengths[row] = position, row + 1, position + 1
            slots[row] = blocks[position // block_size] * block_size + position % block_size
            tables[row * width : row * width + len(blocks)] = array.array("i", blocks)
        for row in range(len(sequences), rows):
            token_ids[row], positions[row], slots[row], starts[row + 1], lengths[row] = 0, 0, -1, row + 1, 0

    def _padded_shape(self, num_tokens: int, num_seqs: int, bucket: Bucket | None) -> tuple[int, int]:
        if bucket is None:
            return num_tokens, num_seqs
        seqs = {
            "piecewise": max(num_seqs, 1),
            "full": min(bucket.size, self._max_seqs),
            "full_decode": bucket.size,
        }
        return bucket.size, seqs[bucket.kind]

    def _write(self, fields: Sequence[list[int] | np.ndarray]) -> None:
        for index, (buffer, values) in enumerate(zip(self._buffers, fields, strict=True)):
            region = slice(len(values)) if isinstance(values, list) else tuple(map(slice, values.shape))
            if self._arrays is not None:
                self._arrays[index][region] = values
            else:
                # Torch lends pinned memory again only after the copy, so the next step may be staged at once.
                staging = torch.as_tensor(values, dtype=buffer.dtype).pin_memory()
                buffer[region].copy_(staging, non_blocking=True)

    def _views(self, num_tokens: int, num_seqs: int) -> Batch:
        lengths = (num_tokens, num_tokens, num_tokens, num_seqs, num_seqs + 1, num_seqs)
        return Batch(*(buffer[:length] for buffer, length in zip(self._buffers, lengths, strict=True)))
