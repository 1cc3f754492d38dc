"""Writes the stages of a compilation as numbered, readable files.

A manifest lists each file with its checksum. That is how a later dump tells ours from the user's, which
includes any of ours that the user has edited.
"""

import itertools
import json
import logging
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from compilation.cache.entry import checksum
from compilation.errors import CompilationError

if TYPE_CHECKING:
    from torch import fx

logger = logging.getLogger(__name__)

MANIFEST = ".compiled-llm-dump"
_HEADING = "# The files that compiled-llm wrote here. Its next dump removes those that are unchanged."


class Dump:
    """Adds to the dump in `folder`, and does nothing without one."""

    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder).expanduser() if folder else None

    def start(self) -> None:
        """Removes the earlier dump."""
        if self.folder is None:
            return
        try:
            for path in self.files():
                path.unlink()
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / MANIFEST).write_text(f"{_HEADING}\n")
        except OSError as error:
            raise self._unwritable(error) from error

    def files(self) -> list[Path]:
        """Those that are still as they were written, in that order."""
        found = []
        for line in self._manifest():
            digest, _, name = line.partition(" ")
            path = Path(str(self.folder), Path(name).name)
            if path.is_file() and checksum(path.read_bytes()) == digest:
                found.append(path)
        return found

    def write(self, name: str, content: str) -> Path:
        """Under another name, if the user has a file of this one."""
        assert self.folder is not None
        wanted, data = self.folder / name, content.encode(errors="backslashreplace")
        others = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
        try:
            if not self._manifest():
                self.start()
            paths = itertools.chain([wanted], others)
            path = next(path for path in paths if not (path.is_symlink() or path.exists()))
            with path.open("xb") as file:
                file.write(data)
            with (self.folder / MANIFEST).open("a", encoding="utf-8") as manifest:
                manifest.write(f"{checksum(data)} {path.name}\n")
        except OSError as error:
            raise self._unwritable(error) from error
        if path != wanted:
            logger.warning("%s is not as a dump left it, so it stays; see %s instead.", wanted, path.name)
        return path

    def text(self, name: str, content: str, suffix: str = ".py") -> None:
        if self.folder is not None:
            # A user's pass may have any name.
            plain = "".join(letter if letter.isalnum() else "_" for letter in name)[:200]
            self.write(f"{len(self._manifest()):03}_{plain}{suffix}", content)

    def data(self, name: str, value: Any) -> None:
        if self.folder is not None:
            self.text(name, json.dumps(value, indent=1), ".json")

    def graph(self, name: str, module: "fx.GraphModule") -> None:
        if self.folder is not None:
            self.text(name, module.print_readable(print_output=False, include_stride=True))

    def bytecode(self, _original: CodeType, transformed: CodeType) -> None:
        if self.folder is not None:
            import depyf

            self.text("transformed_bytecode", depyf.decompile(transformed))

    def _manifest(self) -> list[str]:
        assert self.folder is not None
        try:
            lines = (self.folder / MANIFEST).read_text(encoding="utf-8", errors="replace").splitlines()
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._unwritable(error) from error
        if lines and lines[0] != _HEADING:
            raise self._unwritable(f"its {MANIFEST} was not written by a dump")
        return lines[1:]

    def _unwritable(self, why: object) -> CompilationError:
        return CompilationError(f"Cannot write to debug_dump_path {self.folder}: {why}")
