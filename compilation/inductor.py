"""Compiles one piece with Inductor, into code that can be stored."""

import ast
import copy
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from compilation import torch_internals
from compilation.cache.entry import checksum
from compilation.config import CompilationConfig
from compilation.errors import CompilationError
from compilation.native.build import find_compiler
from compilation.options import suggest
from compilation.piece_code import PROVIDED_NAMES, PieceCode
from compilation.shapes import SymbolicSizes
from compilation.splitting import Piece

_SCALAR_LETTERS = {"int64_t": "i", "uintptr_t": "i", "float": "f"}


def inductor_settings(config: CompilationConfig, device: torch.device) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if device.type == "cpu":
        find_compiler()
        # The thread count is then no part of the code, nor of the cache key.
        settings["cpp.dynamic_threads"] = True
    known = torch_internals.inductor_options()
    for name in (*config.inductor_compile_config, *config.inductor_passes):
        if name not in known:
            raise CompilationError(f"Inductor has no option {name!r}{suggest(name, known)}")
    hooks = {hook: import_object(path, "inductor_passes") for hook, path in config.inductor_passes.items()}
    hooks = {hook: found() if isinstance(found, type) else found for hook, found in hooks.items()}
    return {**settings, **config.inductor_compile_config, **hooks}


def import_object(path: str, option: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise CompilationError(f"{option}: cannot import {path!r} ({error})") from error


def compile_piece(
    piece: Piece, traced_sizes: SymbolicSizes, sizes: SymbolicSizes, settings: Mapping[str, Any]
) -> torch_internals.InductorOutput:
    """For the bounds of `sizes`, which may be narrower than those that the piece was traced for."""
    inputs = [sizes.translate(value, traced_sizes) for value in piece.input_values()]
    graph = copy.deepcopy(piece.graph)
    for node in graph.nodes:
        node.meta = {key: value for key, value in node.meta.items() if key == "stack_trace"}
    expected = len(inputs), len(graph.output_node().args[0])  # type: ignore[arg-type]
    try:
        output = torch_internals.compile_with_inductor(
            fx.GraphModule({}, graph), inputs, sizes.fake_mode, settings
        )
    except torch_internals.compiler_errors() as error:
        raise CompilationError(
            f"Inductor failed; backend='eager' and -O0 run without it.\n{error}"
        ) from error
    if (output.num_inputs, output.num_outputs) != expected:
        raise CompilationError(
            "A piece needs AOTAutograd's runtime wrappers, which a stored program lacks; its outputs may alias "
            "each other. Change splitting_ops, or use mode 2."
        )
    return output


def storable_code(
    output: torch_internals.InductorOutput, device: torch.device, folder: Path, constants: dict[str, Tensor]
) -> PieceCode:
    """Adds the piece's kernel libraries to `folder`, and its constants to `constants`."""
    keys = {name: f"inductor_{len(constants) + index}" for index, name in enumerate(output.constants)}
    constants.update({keys[name]: tensor for name, tensor in output.constants.items()})
    if device.type != "cpu":
        return PieceCode("inductor_module", output.source, constants=keys)
    module = torch_internals.load_with_inductor(output.source, output.constants)
    statements = ast.parse(output.source).body
    kernels = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [types, *_])):
                library = Path(getattr(module, name).__self__.__file__).read_bytes()
                file = f"{checksum(library)}.so"
                (folder / file).write_bytes(library)
                kernels[name] = [file, "".join(map(_signature_letter, ast.literal_eval(types)))]
    source = _needed_by_call(statements, {*PROVIDED_NAMES, *kernels, *keys})
    if "async_compile" in source:
        raise CompilationError(
            "Inductor's output cannot be stored with this inductor_compile_config; use mode 2."
        )
    return PieceCode("python", source, kernels, keys)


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
