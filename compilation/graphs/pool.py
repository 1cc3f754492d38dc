"""The memory that launch lists share."""

import bisect
import contextlib
import mmap
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def _zeros(size: int) -> Tensor:
    if size < _HUGE_PAGE // 2:
        return torch.zeros(size, dtype=torch.uint8)
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


@dataclass
class _Block:
    memory: Tensor
    buffer: memoryview
    # Dies with the last tensor that uses the block.
    loan: "weakref.ref[memoryview] | None" = None


class MemoryPool:
    """Lends a block again once its tensor is gone, but never frees one: launches still point there."""

    def __init__(self, rounds_up: bool = False) -> None:
        """`rounds_up` is for graphs in any order, of which each larger one would need new blocks."""
        self._rounds_up = rounds_up
        self._blocks: list[_Block] = []  # smallest first
        self._sizes: list[int] = []
        self._by_address: dict[int, _Block] = {}

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        last = sum(map(operator.mul, shape, strides)) - sum(strides)
        size = max(1, last + 1) * dtype.itemsize
        for block in self._blocks[bisect.bisect_left(self._sizes, size) :]:
            if block.loan is None or block.loan() is None:
                break
        else:
            room = 1 << (size - 1).bit_length() if self._rounds_up else size
            memory = _zeros(room)
            block = self._by_address[memory.data_ptr()] = _Block(memory, memory.numpy().data)
            self._blocks.insert(bisect.bisect_left(self._sizes, room), block)
            bisect.insort(self._sizes, room)
        loan = block.buffer[:size]
        block.loan = weakref.ref(loan)
        return torch.frombuffer(loan, dtype=dtype).as_strided(shape, strides)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._by_address
