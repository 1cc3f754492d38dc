"""Memory for weights on the CPU. Its addresses stay, whether its pages are the process's own or a file's."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from model_executor.platforms.huge_pages import HUGE_PAGE, advise
from model_executor.platforms.numa import spread_over_nodes

_REGION_BYTES, _PART_BYTES = 256 << 20, 64 << 20
_CACHE_LINE = 64
_MAP_FIXED = 0x10

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


def _whole_pages(size: int) -> int:
    return size + -size % HUGE_PAGE


class _Region:
    def __init__(self, size: int, advice: str) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.mapping, self._advice = mmap.mmap(-1, _whole_pages(size) + HUGE_PAGE, flags=flags), advice
        everything = np.frombuffer(self.mapping, np.uint8)
        self.memory = everything[-everything.ctypes.data % HUGE_PAGE :][: _whole_pages(size)]
        self.used = 0
        self._place()

    @property
    def used_pages(self) -> np.ndarray:
        return self.memory[: _whole_pages(self.used)]

    def remap(self, part: np.ndarray, descriptor: int = -1, offset: int = 0) -> None:
        """Onto a file, or onto zeros. It is private either way, so that no write can reach the file."""
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
        address = part.ctypes.data
        if _mmap(address, len(part), mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._place()

    def _place(self) -> None:
        advise(self.mapping, self._advice)
        spread_over_nodes(self.mapping)


class _Arena:
    def __init__(self, advice: str) -> None:
        self.regions: list[_Region] = []
        self._advice, self._open = advice, list[_Region]()

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not self._open or size > len(self._open[-1].memory) - self._open[-1].used:
            self._open.append(_Region(max(size, _REGION_BYTES), self._advice))
            self.regions.append(self._open[-1])
        region = self._open[-1]
        taken = region.memory[region.used : region.used + size].data
        region.used += size + -size % _CACHE_LINE
        # set_ gives a tensor that owns its storage; the compiler treats a view as an alias of its base.
        storage = torch.frombuffer(taken, dtype=dtype).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage).resize_(tuple(shape))

    def seal(self) -> list[_Region]:
        sealed, self._open = self._open, []
        return sealed


class Image:
    """The memory of a model's weights, as the content of one file and a few scattered pages."""

    def __init__(self, dense: Sequence[_Region], sparse: Sequence[_Region]) -> None:
        self._dense, self._sparse = dense, sparse
        self.nbytes = sum(len(region.used_pages) for region in dense)
        self.is_mapped = False

    def place_of(self, tensor: Tensor) -> tuple[int, int] | None:
        """Its region and its offset there. None if it lies elsewhere."""
        for number, region in enumerate([*self._dense, *self._sparse]):
            if 0 <= (offset := tensor.data_ptr() - region.memory.ctypes.data) < region.used:
                return number, offset
        return None

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            for _, part, _ in self._parts():
                file.write(part.data)

    def map(self, path: Path) -> None:
        with self._opened(path) as descriptor:
            self.is_mapped = True
            for region, part, offset in self._parts():
                region.remap(part, descriptor, offset)

    def read(self, path: Path) -> None:
        def read_part(place: tuple[_Region, np.ndarray, int]) -> None:
            _, part, offset = place
            if os.preadv(descriptor, [part.data], offset) != len(part):
                raise OSError(f"{path.name} has shrunk")

        with self._opened(path) as descriptor, ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(read_part, self._parts()))

    def unmap(self, keep: bool = True) -> None:
        """Gives it pages of its own again. A write to a mapped page would do so too, but in small ones."""
        for region, part, _ in self._parts() if self.is_mapped else ():
            content = part.copy() if keep else None
            try:
                region.remap(part)
            finally:  # even after Ctrl-C
                if content is not None:
                    part[:] = content
        self.is_mapped = False

    def scattered_pages(self) -> dict[str, Tensor]:
        """Those of the reserves that hold anything."""
        found: dict[str, np.ndarray] = {}
        for number, pages in enumerate(self._reserves()):
            used = np.flatnonzero(pages.any(axis=1))
            found |= {f"places {number}": used, f"pages {number}": pages[used]}
        return {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in found.items()}

    def restore_pages(self, stored: dict[str, Tensor]) -> None:
        for number, pages in enumerate(self._reserves()):
            pages[stored[f"places {number}"].numpy()] = stored[f"pages {number}"].numpy()

    def _reserves(self) -> Iterator[np.ndarray]:
        return (region.used_pages.view(np.int64).reshape(-1, 512) for region in self._sparse)

    def _parts(self) -> Iterator[tuple[_Region, np.ndarray, int]]:
        """Each with its offset in the file."""
        offset = 0
        for region in self._dense:
            for start in range(0, len(pages := region.used_pages), _PART_BYTES):
                yield region, (part := pages[start : start + _PART_BYTES]), offset
                offset += len(part)

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[int]:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != self.nbytes:
                raise OSError(f"{path.name} has the wrong size")
            yield file.fileno()


class HugePageAllocator:
    """Decode reads every weight each step; with 4 KiB pages it would wait on address translation."""

    def __init__(self) -> None:
        self._dense, self._sparse = _Arena("MADV_HUGEPAGE"), _Arena("MADV_NOHUGEPAGE")
        self.image = Image((), ())

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._dense.take(shape, dtype)

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """In small pages, for a tensor of which little is ever written."""
        return self._sparse.take(shape, dtype)

    def seal(self) -> Image:
        """Of all that it has given out. Later tensors, such as an adapter's, share no page with that."""
        self.image = Image(self._dense.seal(), self._sparse.seal())
        return self.image

    def release(self) -> None:
        """Gives every page back. The tensors keep their addresses, and lose their contents."""
        self.image.unmap(keep=False)
        for region in (*self._dense.regions, *self._sparse.regions):
            region.mapping.madvise(mmap.MADV_DONTNEED)
