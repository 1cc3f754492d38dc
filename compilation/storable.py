"""Turns Inductor's output into code that can be stored. On CPU that code runs without Inductor."""

import ast
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compilation import torch_internals
from compilation.cache.entry import checksum
from compilation.errors import CompilationError
from compilation.piece_code import PROVIDED_NAMES, PieceCode

_SCALAR_LETTERS = {"int64_t": "i", "uintptr_t": "i", "float": "f"}


class CodeCollector:
    """Gathers the constants and the C++ kernels of all pieces."""

    def __init__(self, constants: Mapping[str, Tensor]) -> None:
        self.constants = dict(constants)
        self._kernels: dict[str, tuple[list[str], str]] = {}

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
                    file = f"{checksum(source.encode())}.so"
                    self._kernels[file] = types, source
                    kernels[name] = [file, "".join(map(_signature_letter, types))]
        source = _needed_by_call(statements, {*PROVIDED_NAMES, *kernels, *keys})
        if "async_compile" in source:
            raise CompilationError(
                "Inductor's output cannot be stored with this inductor_compile_config; use mode 2."
            )
        return PieceCode("python", source, kernels, keys)

    def build_kernels(self, folder: Path, settings: Mapping[str, Any]) -> None:
        if not self._kernels:
            return
        # Precompiling torch's headers takes as long as building two kernels without.
        options = {"cpp_cache_precompile_headers": len(self._kernels) > 2, **settings}
        try:
            libraries = torch_internals.build_cpp_kernels(list(self._kernels.values()), options)
        except torch_internals.compiler_errors() as error:
            raise CompilationError(f"Inductor's C++ did not build; -O0 runs without it.\n{error}") from error
        for file, library in zip(self._kernels, libraries, strict=True):
            (folder / file).write_bytes(library.read_bytes())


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
