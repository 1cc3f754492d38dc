"""Writes the stages of a compilation as numbered, readable files."""

import itertools
from pathlib import Path
from types import CodeType

from torch import fx

from compilation.errors import CompilationError


class Dump:
    """Does nothing without a folder."""

    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder).expanduser() if folder else None
        self._numbers = itertools.count()

    def text(self, name: str, content: str, suffix: str = ".py") -> None:
        if self.folder is None:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{next(self._numbers):02}_{name}{suffix}").write_text(content, encoding="utf-8")
        except OSError as error:
            raise CompilationError(f"Cannot write to debug_dump_path {self.folder}: {error}") from error

    def graph(self, name: str, module: fx.GraphModule) -> None:
        if self.folder is not None:
            self.text(name, module.print_readable(print_output=False, include_stride=True))

    def bytecode(self, _original: CodeType, transformed: CodeType) -> None:
        if self.folder is not None:
            import depyf

            self.text("transformed_bytecode", depyf.decompile(transformed))
