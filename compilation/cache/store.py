"""The compile cache. Whatever goes wrong with it costs a warning and a rebuild, and nothing more."""

import contextlib
import json
import logging
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from compilation.cache.entry import Entry, UnusableEntryError, checksum
from compilation.cache.temporary_root import claim, temporary_root
from compilation.cache.workshop import AbandonedError, Workshop
from compilation.config import CompilationConfig, CompilationMode
from compilation.errors import CompilationError, ToolchainError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Only folders with such a name are ours to delete; the user may have chosen a folder that holds more.
_KINDS = (
    "program",
    "tower",
    "kernels",
    "launcher",
    "limits",
    "tokenizer",
    "recipe",
    "fingerprint",
    "weights",
    "tiles",
    "codings",
)
_ENTRY_NAME = re.compile(rf"({'|'.join(_KINDS)})-[0-9a-f]{{32}}((\.[0-9a-f]{{8}})?\.partial)?")
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Place:
    """Where the entry for some factors is, or would be."""

    entry: Entry
    factors: Mapping[str, str]
    abandoned: threading.Event

    def load(self, load: Callable[[Path], T]) -> T:
        """Raises an UnusableEntryError unless the entry is there and sound."""
        self.entry.verify(self.factors)
        try:
            loaded = load(self.entry.folder)
        except OSError as error:
            raise UnusableEntryError(f"it cannot be loaded ({error})") from error
        with contextlib.suppress(OSError):  # the cache may be mounted read-only
            os.utime(self.entry.folder)
        return loaded

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Raises an OSError if the entry cannot be written."""
        lock, timeout = _lock(self.entry), 0.0
        self.entry.folder.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        while not lock.is_locked:
            if self.abandoned.is_set():
                raise AbandonedError
            try:
                lock.acquire(timeout)
            except Timeout:
                if not timeout:
                    logger.info("Waiting for another process that is building %s.", self.entry.folder)
                timeout = _POLL_SECONDS
        try:
            yield
        finally:
            lock.release()

    def publish(self, write: Callable[[Path], object], private: bool = False) -> None:
        """`write` fills an empty folder. Only its owner can read a `private` entry. Hold the lock for it."""
        self.entry.publish(write, self.factors, private)


class CompileCache:
    def __init__(self, config: CompilationConfig, announce: bool = True) -> None:
        """With `announce`, the first miss tells the user why this start takes long."""
        self.root = Path(config.cache_dir).expanduser() if config.enable_cache and config.cache_dir else None
        self.max_bytes = config.cache_max_bytes
        # Why each kind of entry that this engine needed had to be built.
        self.misses: dict[str, str] = {}
        # The kinds that were built but could not be kept.
        self.unstored: set[str] = set()
        self._announce = announce
        self._contents = "the model" if config.mode is CompilationMode.VLLM_COMPILE else "the kernels"
        self.abandoned = threading.Event()
        # For threads that want the same entry, of which only one should fetch it.
        self.turn = threading.Lock()
        self._workshops: list[Workshop] = []

    def fetch(
        self,
        kind: str,
        factors: Mapping[str, Any],
        build: Callable[[Path], None],
        load: Callable[[Path], T],
        require_tools: Callable[[], object] = lambda: None,
    ) -> T:
        """Loads the entry for `factors`, after building it if need be.

        `build` fills an empty folder with files. `load` must not need the folder once it has returned, and
        may raise UnusableEntryError. `require_tools` raises if `build` could not succeed, before the log
        promises that it will.
        """
        place = self.place(kind, factors)
        if place is None:
            self.misses[kind] = "the cache is not in use"
            self.unstored.add(kind)
            with self._built(build) as folder:
                return load(folder)
        with contextlib.suppress(UnusableEntryError):
            return place.load(load)
        with _locked_if_writable(place) as writable:
            try:
                return place.load(load)  # another process may have built it meanwhile
            except UnusableEntryError as problem:
                require_tools()
                if writable and self._announce:
                    self._announce = False
                    logger.info(
                        "This first start compiles %s, which takes a while. Later starts will not: "
                        "they load the result from %s.",
                        self._contents,
                        self.root,
                    )
                self._explain_miss(place.entry, place.factors, problem)
            with _marked_unfinished(place.entry), self._built(build) as folder:
                loaded = load(folder)
                if not (writable and self._store(place, folder)):
                    self.unstored.add(kind)
                return loaded

    def abandon(self) -> None:
        """Ends what other threads are building through this object, or are waiting for."""
        self.abandoned.set()
        for workshop in list(self._workshops):
            workshop.stop()

    def entries(self) -> list[Entry]:
        """Most recently used first."""
        found = []
        with contextlib.suppress(OSError):
            for path in self.root.iterdir() if self.root else ():
                with contextlib.suppress(OSError):  # another process may be pruning
                    if _ENTRY_NAME.fullmatch(path.name):
                        found.append((Entry(path).last_used(), path))
        return [Entry(path) for _, path in sorted(found, reverse=True)]

    def prune(self, max_bytes: int, keep: Entry | None = None) -> list[Entry]:
        """Removes the least recently used entries until the rest fit, and returns them.

        Weights go first: one such entry would otherwise push out thousands that took as long to make.
        """
        removed, total = [], 0
        for entry in sorted(self.entries(), key=lambda entry: entry.kind == "weights"):
            # An entry whose lock is taken is being built.
            with contextlib.suppress(FileNotFoundError, Timeout):
                total += entry.size()
                if entry != keep and (total > max_bytes or entry.folder.suffix == ".partial"):
                    with _lock(entry).acquire(blocking=False):
                        entry.remove()
                    removed.append(entry)
        return removed

    def place(self, kind: str, factors: Mapping[str, Any]) -> Place | None:
        """None if the cache is not in use."""
        if self.root is None:
            return None
        try:
            _check_safe(self.root)
        except OSError as error:
            logger.warning(
                "Not using the compile cache %s, which holds executable code: %s. Mend that, or set "
                "another cache_dir.",
                self.root,
                error,
            )
            return None
        flat = dict(_flattened(factors))
        entry = Entry(self.root / f"{kind}-{checksum(json.dumps(flat, sort_keys=True).encode())}")
        return Place(entry, flat, self.abandoned)

    def _explain_miss(self, entry: Entry, factors: Mapping[str, str], problem: UnusableEntryError) -> None:
        if os.path.exists(entry.folder):
            self.misses[entry.kind] = str(problem)
            logger.warning("Rebuilding the compile cache's entry %s: %s.", entry.folder, problem)
            return
        others = [other.factors() for other in self.entries() if other.kind == entry.kind]
        nearest = min((_differences(factors, other) for other in others if other), key=len, default=None)
        self.misses[entry.kind] = "there is no entry yet"
        if nearest and entry.kind != "kernels":  # Most of those are other libraries, and not older ones.
            self.misses[entry.kind] = reason = f"the nearest entry differs in {', '.join(nearest[:8])}"
            logger.info("Compile cache miss for the %s: %s.", entry.kind, reason)

    def _store(self, place: Place, built: Path) -> bool:
        try:
            place.publish(lambda to: [shutil.copyfile(path, to / path.name) for path in built.iterdir()])
            self.prune(self.max_bytes, keep=place.entry)
        except OSError as error:
            _warn_unwritable(place.entry, error)
            return False
        return True

    @contextlib.contextmanager
    def _built(self, build: Callable[[Path], None]) -> Iterator[Path]:
        """Builds outside the cache, so that a full or read-only one cannot fail the build."""
        with contextlib.ExitStack() as stack:
            try:
                workshop = stack.enter_context(Workshop(Path(tempfile.mkdtemp(prefix="compiled-llm-"))))
                self._workshops.append(workshop)
                stack.callback(self._workshops.remove, workshop)
                if self.abandoned.is_set():
                    raise AbandonedError
                build(workshop.folder)
            except (OSError, CompilationError) as error:
                if not any(
                    sign in str(error) for sign in ("No space left", "quota exceeded", "No usable temporary")
                ):
                    raise
                raise ToolchainError(
                    "Compiling needs room in the temporary folder, which is full or unwritable. Free some, "
                    "or name another in TMPDIR; -O0 (optimization_level=0) runs without."
                ) from error
            yield workshop.folder


def _check_safe(root: Path) -> None:
    """A folder that the user chose may be another's. Ours in a temporary directory must not be."""
    if root == temporary_root(root.parent):
        claim(root)
    elif os.path.exists(root) and root.stat().st_mode & stat.S_IWOTH:
        raise PermissionError("every user can write to it (chmod o-w stops that)")


@contextlib.contextmanager
def _marked_unfinished(entry: Entry) -> Iterator[None]:
    """Only a process that is killed leaves its mark behind."""
    mark = entry.folder.parent / "locks" / f"{entry.folder.name}.building"
    if os.path.exists(mark):
        logger.warning("An earlier build of %s did not finish; building it again.", entry.folder)
    with contextlib.suppress(OSError):
        mark.touch()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            mark.unlink()


def _lock(entry: Entry) -> FileLock:
    """The kernel releases it when its holder dies."""
    return FileLock(entry.folder.parent / "locks" / f"{entry.folder.name.partition('.')[0]}.lock")


@contextlib.contextmanager
def _locked_if_writable(place: Place) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(place.locked())
            writable = True
        except OSError as error:
            _warn_unwritable(place.entry, error)
            writable = False
        yield writable


def _warn_unwritable(entry: Entry, error: OSError) -> None:
    logger.warning(
        "Cannot store the %s in the compile cache %s (%s), so the next start will compile again.",
        entry.kind,
        entry.folder.parent,
        error,
    )


def _flattened(factors: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in factors.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, sort_keys=True)


def _differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    def described(name: str) -> str:
        now, then = ours.get(name, "unset"), theirs.get(name, "unset")
        return f"{name} ({then} there, {now} here)" if len(now) + len(then) < 60 else name

    return [
        described(name) for name in sorted(ours.keys() | theirs.keys()) if ours.get(name) != theirs.get(name)
    ]
