"""Tells checkpoints apart by the content of their weights, wherever they lie and whatever their dates say."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compilation.cache.entry import UnusableEntryError, checksum, file_checksum
from compilation.cache.store import CompileCache
from model_executor.checkpoint.base import CheckpointError
from model_executor.checkpoint.files import Checkpoint

# A smaller file is read sooner than its checksum is stored.
_LEAST_REMEMBERED_BYTES = 32 << 20
# Clocks of file systems tick coarsely, so a file this young may change again and keep its times.
_SETTLING_SECONDS = 2
_SAMPLES, _SAMPLE_BYTES = 128, 512


class Stamp(NamedTuple):
    """Changes whenever the file does: unlike its mtime, no program can set a file's ctime."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    # For file systems that make up inodes and ctimes, as mounts of object stores do.
    samples: str


class WeightFiles:
    """Downloads them if need be, and notes their state."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if names := checkpoint.gguf_files:
            checkpoint.gguf(download=True)
            self._shard_of: dict[str, str] = {}
        else:
            names, self._shard_of = checkpoint.weight_files()
        self.paths = [checkpoint.file(name) or checkpoint.folder / name for name in names]
        self._stamps = [_stamp(path) for path in self.paths]

    def have_changed(self) -> bool:
        """Since this was made."""
        with contextlib.suppress(CheckpointError):
            return self._stamps != [_stamp(path) for path in self.paths]
        return True

    @property
    def samples(self) -> list[tuple[int, str]]:
        """Tells two models apart without reading them, but misses a change to only a few weights."""
        return [(stamp.size, stamp.samples) for stamp in self._stamps]

    def fingerprint(self, cache: CompileCache) -> str:
        """A large file is read once. Its checksum is then remembered in the cache, under its stamp."""
        files = [_checksum(*each, cache) for each in zip(self.paths, self._stamps, strict=True)]
        return checksum(repr((files, sorted(self._shard_of.items()))).encode())


def _stamp(path: Path) -> Stamp:
    with _reading(path), path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        places = (status.st_size * index // _SAMPLES for index in range(_SAMPLES))
        samples = checksum(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places))
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, samples)


def _checksum(path: Path, stamp: Stamp, cache: CompileCache) -> str:
    place = cache.place("fingerprint", stamp._asdict()) if stamp.size >= _LEAST_REMEMBERED_BYTES else None
    with contextlib.suppress(UnusableEntryError):
        if place:
            return place.load(lambda folder: (folder / "checksum").read_text())
    is_settled = time.time() - stamp.ctime_ns / 1e9 > _SETTLING_SECONDS
    with _reading(path):
        found = file_checksum(path)
    if place and is_settled and _stamp(path) == stamp:
        with contextlib.suppress(OSError), place.locked():  # The cache may be read-only.
            place.publish(lambda folder: (folder / "checksum").write_text(found))
    return found


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
