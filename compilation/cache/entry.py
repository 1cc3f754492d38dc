"""One folder of the compile cache: its files, and a manifest that vouches for them."""

import contextlib
import json
import mmap
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import xxhash

from compilation.cache.workshop import Workshop

MANIFEST = "manifest.json"
# A larger file is read in parts of this size, side by side.
_PART_BYTES = 64 << 20


class UnusableEntryError(Exception):
    """The entry is damaged, out of date, or not to be trusted."""


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def file_checksum(path: Path) -> str:
    if (size := path.stat().st_size) <= _PART_BYTES:
        return checksum(path.read_bytes())

    def of_part(start: int) -> bytes:
        length = min(_PART_BYTES, size - start)
        with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as part:
            # What is read from the disk then comes in huge pages, and stored weights can be mapped so.
            with contextlib.suppress(AttributeError, OSError):
                part.madvise(mmap.MADV_HUGEPAGE)
            return xxhash.xxh3_128_digest(part)

    with path.open("rb") as file, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        try:
            return checksum(b"".join(pool.map(of_part, range(0, size, _PART_BYTES))))
        except ValueError as error:
            raise OSError(f"{path.name} has shrunk") from error


@dataclass(frozen=True)
class Entry:
    folder: Path

    @property
    def kind(self) -> str:
        return self.folder.name.rpartition("-")[0]

    def factors(self) -> dict[str, str]:
        """What the entry was built from; empty if its manifest is unreadable."""
        try:
            return dict(json.loads((self.folder / MANIFEST).read_bytes())["factors"])
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.iterdir())

    def last_used(self) -> float:
        return self.folder.stat().st_mtime

    def verify(self, factors: Mapping[str, str]) -> None:
        """Must pass before anything in the entry is loaded."""
        try:
            trusted_owners = (os.getuid(), 0, self.folder.parent.stat().st_uid)
            for path in (self.folder, *self.folder.iterdir()):
                status = path.stat()
                if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or status.st_uid not in trusted_owners:
                    raise UnusableEntryError(f"other users can write to {path.name}")
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            if manifest["factors"] != factors:
                raise UnusableEntryError("its manifest describes other code")
            found = _checksums(self.folder)
            for name in found.keys() | manifest["files"].keys():
                if found.get(name) != manifest["files"].get(name):
                    raise UnusableEntryError(f"{name} fails its checksum")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnusableEntryError(f"it cannot be read ({error})") from error

    def publish(self, write: Callable[[Path], object], factors: Mapping[str, str], private: bool) -> None:
        """Readers see the whole entry or none. The caller holds the entry's lock."""
        for stale in self.folder.parent.glob(f"{self.folder.name}*.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        # The name is its own, since a killed process's folder may be removed a moment later.
        partial = self.folder.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
        with Workshop(partial):
            partial.mkdir(mode=0o700)
            write(partial)
            manifest = {"factors": factors, "files": _checksums(partial)}
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))
            Entry(partial).set_readers(private)
            self.remove()
            partial.rename(self.folder)

    def set_readers(self, private: bool) -> None:
        """The folder of a private entry stays open, so that others can list and prune the cache."""
        for path in self.folder.iterdir():
            path.chmod(path.stat().st_mode & stat.S_IWUSR | (0o400 if private else 0o444))
        self.folder.chmod(0o755)

    def remove(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: file_checksum(path) for path in folder.iterdir() if path.name != MANIFEST}
