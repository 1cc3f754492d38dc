"""Turns Inductor's output into code that can be stored. On CPU that code runs without Inductor."""

import ast
import functools
import itertools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compilation import torch_internals
from compilation.cache.entry import checksum
from compilation.errors import CompilationError
from compilation.native.build import run_compiler
from compilation.piece_code import KERNELS_FILE, PROVIDED_NAMES, PieceCode

_SCALAR_LETTERS = {"int64_t": "i", "uintptr_t": "i", "float": "f"}
_INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
# Precompiling torch's headers takes as long as two builds, so it pays only in a process that makes more.
_BUILDS_BEFORE_PRECOMPILING = 2
_builds = itertools.count()


class CodeCollector:
    """Gathers the constants and the C++ kernels of all pieces."""

    def __init__(self, constants: Mapping[str, Tensor]) -> None:
        self.constants = dict(constants)
        # Their sources, by symbol.
        self._kernels: dict[str, str] = {}

    def add(self, output: torch_internals.InductorOutput, device: torch.device) -> PieceCode:
        first = len(self.constants)
        keys = {name: f"inductor_{index}" for index, name in enumerate(output.constants, first)}
        self.constants.update({keys[name]: tensor for name, tensor in output.constants.items()})
        if device.type != "cpu":
            return PieceCode("inductor_module", output.source, constants=keys)
        statements = ast.parse(output.source).body
        kernels = {}
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), arguments)):
                    types, source = map(ast.literal_eval, arguments)
                    symbol = f"kernel_{checksum(source.encode())}"
                    self._kernels[symbol] = source
                    kernels[name] = [symbol, "".join(map(_signature_letter, types))]
        source = _needed_by_call(statements, {*PROVIDED_NAMES, *kernels, *keys})
        if "async_compile" in source:
            raise CompilationError(
                "Inductor's output cannot be stored with this inductor_compile_config; use mode 2."
            )
        return PieceCode("python", source, kernels, keys)

    def build_kernels(self, folder: Path, settings: Mapping[str, Any]) -> None:
        if not self._kernels:
            return
        options = {"cpp_cache_precompile_headers": next(_builds) >= _BUILDS_BEFORE_PRECOMPILING, **settings}
        run = functools.partial(
            run_compiler, folder, failure="Inductor's C++ did not build; -O0 runs without it."
        )
        library = torch_internals.build_cpp(_as_one_file(self._kernels), options, run)
        (folder / KERNELS_FILE).write_bytes(library.read_bytes())


def _as_one_file(kernels: Mapping[str, str]) -> str:
    """Torch's headers take ten times as long to compile as a kernel does."""
    ordered = sorted(kernels.items())
    parts = list(dict.fromkeys(line for _, source in ordered for line in _INCLUDE.findall(source)))
    for symbol, source in ordered:
        body = re.sub(r"\bkernel\(", f"{symbol}(", _INCLUDE.sub("", source), count=1)
        parts.append(f"namespace of_{symbol} {{\n{body}\n}}")
    return "\n".join(parts)


def _signature_letter(c_type: str) -> str:
    return "p" if c_type.endswith("*") else _SCALAR_LETTERS[c_type.removeprefix("const ")]


def _needed_by_call(statements: list[ast.stmt], provided: Collection[str]) -> str:
    """Leaves out the imports of Inductor, and its benchmark harness."""
    needed = {"call"}
    kept: set[int] = set()
    while more := [
        index
        for index, statement in enumerate(statements)
        if index not in kept and _defined(statement) & needed
    ]:
        kept.update(more)
        used = {
            node.id for index in more for node in ast.walk(statements[index]) if isinstance(node, ast.Name)
        }
        needed |= used.difference(provided)
    return "\n".join(ast.unparse(statements[index]) for index in sorted(kept))


def _defined(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    return set()
