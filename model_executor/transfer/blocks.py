"""Reads and writes the bytes of whole blocks, on a thread other than the one that runs steps."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kv.layout import StateLayout
from model_executor.transfer.connector import Record


class Blocks:
    """A block's bytes are those of each of its pool's tensors in turn, as they lie in memory."""

    # As much as is copied at a time.
    batch_bytes: int

    def __init__(self, layout: StateLayout, state: Sequence[Tensor]) -> None:
        # By pool: each tensor as a row of bytes for each block, and where its part begins and ends.
        self._parts: list[list[tuple[Any, int, int]]] = []
        for pool in range(len(layout.block_bytes)):
            rows = [
                _rows(tensor) for tensor, (_, own) in zip(state, layout.tensors, strict=True) if own == pool
            ]
            ends = list(itertools.accumulate(each.shape[1] for each in rows))
            self._parts.append(list(zip(map(self._view, rows), [0, *ends], ends, strict=False)))
        # A pipeline stage may have no tensor in a pool.
        self.sizes = [parts[-1][2] if parts else 0 for parts in self._parts]

    def mark(self) -> Any:
        """Stands for the steps that have been submitted so far, after which a copy must come."""

    def read(self, pool: int, block_ids: Sequence[int], after: Any, spare: int) -> list[bytearray]:
        """Each is followed by `spare` bytes."""
        raise NotImplementedError

    def write(self, pool: int, block_ids: Sequence[int], records: Sequence[Record], after: Any) -> None:
        """Ignores what follows a block's bytes. A step that is submitted later finds them."""
        raise NotImplementedError

    def _view(self, rows: Tensor) -> Any:
        return rows


class HostBlocks(Blocks):
    """Uses no op of torch, which would start a second team of threads beside the one that runs steps."""

    batch_bytes = 4 << 20

    def read(self, pool: int, block_ids: Sequence[int], after: Any, spare: int) -> list[bytearray]:
        parts, end = [(view, stop - start) for view, start, stop in self._parts[pool]], bytes(spare)
        return [
            bytearray().join([*(view[at * size : (at + 1) * size] for view, size in parts), end])
            for at in block_ids
        ]

    def write(self, pool: int, block_ids: Sequence[int], records: Sequence[Record], after: Any) -> None:
        for at, record in zip(block_ids, [memoryview(each) for each in records], strict=True):
            for view, start, stop in self._parts[pool]:
                view[at * (stop - start) : (at + 1) * (stop - start)] = record[start:stop]

    def _view(self, rows: Tensor) -> memoryview:
        return rows.view(-1).numpy().data


class DeviceBlocks(Blocks):
    """Copies on streams of its own, through one buffer on the device and one in pinned memory."""

    batch_bytes = 32 << 20

    def __init__(self, layout: StateLayout, state: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(layout, state)
        self._device = device
        self._outwards, self._inwards = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def mark(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self._device).record_event()

    def read(self, pool: int, block_ids: Sequence[int], after: Any, spare: int) -> list[bytearray]:
        if not self._parts[pool]:
            return [bytearray(spare) for _ in block_ids]
        with torch.cuda.stream(self._outwards):
            self._outwards.wait_event(after)
            index = self._index(block_ids)
            gathered = torch.cat([rows[index] for rows, _, _ in self._parts[pool]], dim=1)
            on_host = self._pinned(gathered.shape, torch.uint8).copy_(gathered, non_blocking=True)
            self._outwards.synchronize()
        return [bytearray().join([row.data, bytes(spare)]) for row in on_host.numpy()]

    def write(self, pool: int, block_ids: Sequence[int], records: Sequence[Record], after: Any) -> None:
        with torch.cuda.stream(self._inwards):
            on_host = self._pinned((len(records), self.sizes[pool]), torch.uint8)
            for row, record in zip(on_host.numpy(), records, strict=True):
                row[:] = np.frombuffer(record, np.uint8, len(row))
            index, uploaded = self._index(block_ids), on_host.to(self._device, non_blocking=True)
            self._inwards.wait_event(after)
            for rows, start, stop in self._parts[pool]:
                rows.index_copy_(0, index, uploaded[:, start:stop])
            self._inwards.synchronize()

    def _index(self, block_ids: Sequence[int]) -> Tensor:
        index = self._pinned((len(block_ids),), torch.int64)
        index.numpy()[:] = block_ids
        return index.to(self._device, non_blocking=True)

    def _pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")


def _rows(tensor: Tensor) -> Tensor:
    return tensor.as_strided((len(tensor), tensor.stride(0)), (tensor.stride(0), 1)).view(torch.uint8)
