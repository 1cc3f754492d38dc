"""Memory for the large results of CPU kernels, in a step that has no graph.

malloc hands such memory back to the system at once, so each layer would fault all its pages in again.
"""

import contextlib
import mmap
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compilation.native.launch import Launcher, active_recorder
from compilation.torch_internals import empty_strided_cpu

_LARGE = 1 << 20


@dataclass(eq=False)
class _Block:
    pages: mmap.mmap
    # Dies with the last tensor that uses the block.
    loan: "weakref.ref[memoryview]"


class Recycler:
    """Stands where a recorder would, but launches each kernel at once."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = active_recorder.set(active_recorder.get() or self)
        try:
            yield
        finally:
            active_recorder.reset(token)

    def release(self) -> None:
        self._blocks.clear()

    def add_launch(self, launcher: Launcher, launch: bytes, tensors: Sequence[Tensor]) -> None:
        launcher.run(launch)

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * dtype.itemsize
        if size < _LARGE or 0 in shape:
            return empty_strided_cpu(shape, strides, dtype)
        free = [block for block in self._blocks if block.loan() is None]
        chosen = min((b for b in free if len(b.pages) >= size), key=lambda b: len(b.pages), default=None)
        # If none is large enough one is given up, so there are never more blocks than results alive at once.
        if taken := chosen or max(free, key=lambda block: len(block.pages), default=None):
            self._blocks.remove(taken)
        pages = chosen.pages if chosen else _map_pages(size)
        loan = memoryview(pages)[:size]
        self._blocks.append(_Block(pages, weakref.ref(loan)))
        return torch.frombuffer(loan, dtype=dtype).as_strided(shape, strides)


def _map_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
