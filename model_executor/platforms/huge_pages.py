"""Finds out whether a mapped file would come in huge pages, as a process's own memory does."""

import contextlib
import itertools
import mmap
from pathlib import Path

import numpy as np

HUGE_PAGE = 2 << 20
# With memory fragmented, neither kind of memory gets them throughout.
_LEAST_SHARE = 0.9


def advise(mapping: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        mapping.madvise(getattr(mmap, advice))


def mapping_loses_huge_pages(path: Path) -> bool:
    """That depends on the kernel, the file system, and how the file came into the page cache."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        advise(mapping, "MADV_HUGEPAGE")
        return _huge_bytes_at(_touched(mapping)) < _LEAST_SHARE * len(mapping)


def _touched(mapping: mmap.mmap) -> int:
    """Returns its address."""
    content = np.frombuffer(mapping, np.uint8)
    content[::HUGE_PAGE].sum()
    return content.ctypes.data


def _huge_bytes_at(address: int) -> int:
    with open("/proc/self/smaps", "rb") as lines:
        rest = itertools.dropwhile(lambda line: not line.startswith(b"%08x-" % address), lines)
        own = itertools.takewhile(lambda line: not line.startswith(b"VmFlags"), rest)
        return sum(int(line.split()[1]) << 10 for line in own if b"PmdMapped:" in line)
