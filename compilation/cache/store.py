"""The compile cache. Whatever goes wrong with it costs a warning and a rebuild, and nothing more."""

import contextlib
import json
import logging
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from compilation.cache.entry import Entry, UnusableEntryError, checksum
from compilation.cache.temporary_root import claim, temporary_root
from compilation.config import CompilationConfig, CompilationMode
from compilation.errors import CompilationError, ToolchainError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Only folders with such a name are ours to delete; the user may have chosen a folder that holds more.
_ENTRY_NAME = re.compile(r"(program|kernels|launcher|limits|tokenizer|recipe)-[0-9a-f]{32}(\.partial)?")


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
        flat = dict(_flattened(factors))
        entry = self._entry(kind, flat)
        if entry is None:
            self.misses[kind] = "the cache is not in use"
            self.unstored.add(kind)
            with _built(build) as folder:
                return load(folder)
        with contextlib.suppress(UnusableEntryError):
            return _load_entry(entry, flat, load)
        with _locked(entry) as writable:
            try:
                return _load_entry(entry, flat, load)  # another process may have built it meanwhile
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
                self._explain_miss(entry, flat, problem)
            with _marked_unfinished(entry), _built(build) as folder:
                loaded = load(folder)
                if not (writable and self._store(entry, folder, flat)):
                    self.unstored.add(kind)
                return loaded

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
        """Removes the least recently used entries until the rest fit, and returns them."""
        removed, total = [], 0
        for entry in self.entries():
            # An entry whose lock is taken is being built.
            with contextlib.suppress(FileNotFoundError, Timeout):
                total += entry.size()
                if entry != keep and (total > max_bytes or entry.folder.suffix == ".partial"):
                    with _lock(entry).acquire(blocking=False):
                        entry.remove()
                    removed.append(entry)
        return removed

    def _entry(self, kind: str, factors: Mapping[str, str]) -> Entry | None:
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
        return Entry(self.root / f"{kind}-{checksum(json.dumps(factors, sort_keys=True).encode())}")

    def _explain_miss(self, entry: Entry, factors: Mapping[str, str], problem: UnusableEntryError) -> None:
        if os.path.exists(entry.folder):
            self.misses[entry.kind] = str(problem)
            logger.warning("Rebuilding the compile cache's entry %s: %s.", entry.folder, problem)
            return
        others = [other.factors() for other in self.entries() if other.kind == entry.kind]
        nearest = min((_differences(factors, other) for other in others if other), key=len, default=None)
        self.misses[entry.kind] = "there is no entry yet"
        if nearest:
            self.misses[entry.kind] = reason = f"the nearest entry differs in {', '.join(nearest[:8])}"
            logger.info("Compile cache miss for the %s: %s.", entry.kind, reason)

    def _store(self, entry: Entry, built: Path, factors: Mapping[str, str]) -> bool:
        try:
            entry.publish(built, factors)
            self.prune(self.max_bytes, keep=entry)
        except OSError as error:
            _warn_unwritable(entry, error)
            return False
        return True


def _check_safe(root: Path) -> None:
    """A folder that the user chose may be another's. Ours in a temporary directory must not be."""
    if root == temporary_root(root.parent):
        claim(root)
    elif os.path.exists(root) and root.stat().st_mode & stat.S_IWOTH:
        raise PermissionError("every user can write to it (chmod o-w stops that)")


def _load_entry(entry: Entry, factors: Mapping[str, str], load: Callable[[Path], T]) -> T:
    entry.verify(factors)
    try:
        loaded = load(entry.folder)
    except OSError as error:
        raise UnusableEntryError(f"it cannot be loaded ({error})") from error
    with contextlib.suppress(OSError):  # the cache may be mounted read-only
        os.utime(entry.folder)
    return loaded


@contextlib.contextmanager
def _built(build: Callable[[Path], None]) -> Iterator[Path]:
    """Builds outside the cache, so that a full or read-only one cannot fail the build."""
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compiled-llm-")))
            build(folder)
        except (OSError, CompilationError) as error:
            if not any(
                sign in str(error) for sign in ("No space left", "quota exceeded", "No usable temporary")
            ):
                raise
            raise ToolchainError(
                "Compiling needs room in the temporary folder, which is full or unwritable. Free some, or "
                "name another in TMPDIR; -O0 (optimization_level=0) runs without."
            ) from error
        yield folder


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
    return FileLock(entry.folder.parent / "locks" / f"{entry.folder.stem}.lock")


@contextlib.contextmanager
def _locked(entry: Entry) -> Iterator[bool]:
    """Yields whether the entry can be written."""
    lock = _lock(entry)
    try:
        entry.folder.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another process that is building %s.", entry.folder)
            lock.acquire()
    except OSError as error:
        _warn_unwritable(entry, error)
    try:
        yield lock.is_locked
    finally:
        lock.release()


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
