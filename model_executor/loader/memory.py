"""Memory for weights on the CPU."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from model_executor.platforms.numa import spread_over_nodes

_REGION_BYTES = 256 << 20
_CACHE_LINE = 64


class _Arena:
    def __init__(self, advice: str) -> None:
        self.regions: list[mmap.mmap] = []
        self._advice, self._free = advice, memoryview(b"")

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
                region.madvise(getattr(mmap, self._advice))
            spread_over_nodes(region)
            self.regions.append(region)
            self._free = memoryview(region)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        # set_ gives a tensor that owns its storage; the compiler treats a view as an alias of its base.
        storage = torch.frombuffer(taken, dtype=dtype).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage).resize_(tuple(shape))


class HugePageAllocator:
    """Decode reads every weight each step; with 4 KiB pages it would wait on address translation."""

    def __init__(self) -> None:
        self._dense, self._sparse = _Arena("MADV_HUGEPAGE"), _Arena("MADV_NOHUGEPAGE")

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._dense.take(shape, dtype)

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In small pages, for a tensor of which little is ever written."""
        return self._sparse.take(shape, dtype)

    def release(self) -> None:
        """Gives every page back. The tensors keep their addresses, and lose their contents."""
        for region in (*self._dense.regions, *self._sparse.regions):
            region.madvise(mmap.MADV_DONTNEED)
