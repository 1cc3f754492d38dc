"""Records as files, in a folder that the processes of one user share.

Readers take no lock. A writer holds the folder's lock, adds to the count of bytes first, and then renames
each whole file into place. One that is killed thus leaves at most a count that is too high, and one partial
file, which the next writer replaces. The count is made right whenever it reaches the limit.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock

from compilation.errors import ConfigError
from model_executor.config import DEFAULT_FOLDER_GIB, KVTransferConfig
from model_executor.transfer.connector import KVConnector, Record, extra_config

_RECORD_NAME = re.compile(r"[0-9a-f]{64}")
_PAGE = 4096
# Making room lists the whole folder, so it frees more than is needed at once.
_FULL_AFTER_EVICTION = 0.9
_LOCK_SECONDS = 4
# Neither a link nor a pipe that has a record's name is followed or waited for.
_PLAIN = os.O_NOFOLLOW | os.O_NONBLOCK


class FolderConnector(KVConnector):
    def __init__(self, parent: str, limit: int) -> None:
        # The parent may be a folder that others use too, whose permissions are not ours to change.
        self.folder, self._limit = Path(parent, f"kv-blocks-{os.geteuid()}").absolute(), limit
        self._lock = filelock.FileLock(self.folder / "lock", _LOCK_SECONDS, mode=0o600)
        try:
            self._claim()
        except OSError as error:
            raise ConfigError(f"cannot keep blocks of the KV cache in {parent!r}: {error}") from None

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [_touch(self._path(key)) for key in keys]

    def load(self, keys: Sequence[bytes], size: int) -> list[Record | None]:
        return [_read(self._path(key), size) for key in keys]

    def store(self, records: Mapping[bytes, Record]) -> None:
        self._claim()
        with self._lock.acquire(poll_interval=0.002):
            self._reserve(sum(_on_disk(len(record)) for record in records.values()))
            partial = self.folder / "partial"
            for key, record in records.items():
                partial.unlink(missing_ok=True)
                try:
                    with open(partial, "xb", opener=_open_private) as file:
                        file.write(record)
                    _touch(str(partial))
                    partial.replace(self._path(key))
                except OSError:
                    partial.unlink(missing_ok=True)
                    raise

    def remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(key))

    def _path(self, key: bytes) -> str:
        return f"{self.folder}/{key.hex()}"

    def _claim(self) -> None:
        """Before every write, as the folder may have been deleted to empty it."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        found = self.folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{self.folder} is a link, or belongs to another user")
        if found.st_mode & 0o077:
            self.folder.chmod(0o700)

    def _reserve(self, size: int) -> None:
        if size > self._limit:
            raise OSError(f"the blocks take {size:,} bytes, and the limit is {self._limit:,}")
        with open(_open_private(self.folder / "bytes", os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            count = file.read(21)
            used = int(count) if len(count) == 20 and count.isdigit() else None
            if used is None or used + size > self._limit:
                used = self._evict(size)
            file.seek(0)
            file.write(b"%020d" % (used + size))
            if len(count) > 20:
                file.truncate()

    def _evict(self, room: int) -> int:
        """Deletes the least recently used until there is ample `room`. Returns the bytes that are left."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _RECORD_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        files.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used + room <= self._limit * _FULL_AFTER_EVICTION:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used


class SharedStorageConnector(FolderConnector):
    def __init__(self, config: KVTransferConfig, rank: int) -> None:
        extra = extra_config(config, shared_storage_path=str, size_gib=(int, float))
        if not extra.get("shared_storage_path") or not 0 < extra.get("size_gib", 1) < 2**30:
            raise ConfigError(
                f"{config.kv_connector} needs a shared_storage_path in kv_connector_extra_config, and any "
                "size_gib must be above 0"
            )
        limit = int(extra.get("size_gib", DEFAULT_FOLDER_GIB) * 2**30)
        super().__init__(os.path.expanduser(extra["shared_storage_path"]), limit)


def _on_disk(size: int) -> int:
    return size + -size % _PAGE


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | _PLAIN, 0o600)


def _touch(path: str) -> bool:
    """With our own clock, since the file system's is too coarse to keep the order of one prefix's blocks."""
    now = time.time_ns()
    try:
        os.utime(path, ns=(now, now), follow_symlinks=False)
    except FileNotFoundError:
        return False
    except OSError:  # It may be mounted read-only.
        return os.path.lexists(path)
    return True


def _read(path: str, size: int) -> bytes | None:
    """What cannot be a record gives no bytes, and so counts as damaged."""
    try:
        with open(path, "rb", buffering=0, opener=_open_private) as file:
            found = os.fstat(file.fileno())
            is_ours = stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()
            return file.read(size) if is_ours and found.st_size == size else b""
    except FileNotFoundError:
        return None
    except OSError:
        return b""
