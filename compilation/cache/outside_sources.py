"""Checksums of the code that defines a user's layers and passes, for the cache key."""

import ast
import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from compilation.cache.entry import checksum
from compilation.errors import CompilationError


def outside_sources(objects: Iterable[Any], covered: Collection[str]) -> dict[str, str]:
    """By module: those that define the objects, and the user's own modules that they import in turn."""
    skipped = {*covered, *sys.stdlib_module_names} - {"__main__"}
    pending = []
    for item in objects:
        definition = item if inspect.isclass(item) or inspect.isfunction(item) else type(item)
        if definition.__module__.partition(".")[0] in skipped:
            continue
        try:
            path = Path(inspect.getfile(definition))
            pending.append((definition.__module__, path, path.read_bytes()))
        except (OSError, TypeError) as error:
            raise CompilationError(
                f"{definition.__qualname__} has no source file, so a change to it could not be noticed; "
                "define it in a module or a script."
            ) from error
    sources: dict[str, str] = {}
    while pending:
        name, path, source = pending.pop()
        if name in sources:
            continue
        sources[name] = checksum(source)
        for imported in _imports(name, path, source):
            package = imported.partition(".")[0]
            if package not in skipped and (file := _own_file(imported, package == name.partition(".")[0])):
                pending.append((imported, file, file.read_bytes()))
    return sources


def _imports(name: str, path: Path, source: bytes) -> Iterator[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _own_file(name: str, same_package: bool) -> Path | None:
    """None for an installed library, and for a name that is no module. Imports nothing of a library's."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        package = importlib.util.find_spec(name.partition(".")[0])
        place = str(package and (package.origin or package.submodule_search_locations))
        if same_package or not ("site-packages" in place or "dist-packages" in place):
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and spec.origin.endswith(".py"):
                return Path(spec.origin)
    return None
