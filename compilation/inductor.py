"""Compiles one piece with Inductor."""

import copy
import logging
import os
import pkgutil
import re
import sysconfig
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from compilation import torch_internals
from compilation.cache.temporary_root import claim, temporary_root
from compilation.config import CompilationConfig
from compilation.errors import CompilationError, ToolchainError, suggest
from compilation.native.build import compiler_version, find_compiler
from compilation.shapes import SymbolicSizes
from compilation.splitting import Piece

logger = logging.getLogger(__name__)

# Inductor joins paths into a command line without quoting them, and then splits it as a shell would.
_BREAKS_COMMAND = re.compile(r"""[ \t\r\n'"\\]""")
_UNQUOTABLE = "Inductor cannot build C++ with a space, a quote or a backslash in the path"


def inductor_settings(config: CompilationConfig, device: torch.device) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if device.type == "cpu":
        require_toolchain()
        settings |= _avoid_unquotable_paths()
        if compiler_version() >= 12:
            # It knows every vector extension, so Inductor need not spend 6 s on a trial build for each.
            settings["cpp.vec_isa_ok"] = True
        # The thread count is then no part of the code, nor of the cache key.
        settings["cpp.dynamic_threads"] = True
    known = torch_internals.inductor_options()
    for name in (*config.inductor_compile_config, *config.inductor_passes):
        if name not in known:
            raise CompilationError(f"Inductor has no option {name!r}{suggest(name, known)}")
    hooks = {hook: import_object(path, "inductor_passes") for hook, path in config.inductor_passes.items()}
    hooks = {hook: found() if isinstance(found, type) else found for hook, found in hooks.items()}
    return {**settings, **config.inductor_compile_config, **hooks}


def require_toolchain() -> None:
    """For Inductor on CPU: a compiler, and libraries that it can link with."""
    find_compiler()
    for path in (*torch.__path__, sysconfig.get_config_var("LIBDIR") or ""):
        if _BREAKS_COMMAND.search(path):
            raise ToolchainError(
                f"{_UNQUOTABLE} {path!r}. Install Python and its environment in a folder without one; "
                "-O0 (optimization_level=0) runs as it is."
            )


def _avoid_unquotable_paths() -> dict[str, Any]:
    """Moves Inductor's own folder if need be, and returns the settings that go with that."""
    kernels, headers = torch_internals.inductor_folders()
    if _BREAKS_COMMAND.search(kernels):
        root = temporary_root("/tmp")
        try:
            claim(root)
        except OSError as error:
            raise ToolchainError(
                f"{_UNQUOTABLE} {kernels!r}, nor in {root}: {error}. Name another in TORCHINDUCTOR_CACHE_DIR."
            ) from error
        logger.info("%s %r, so it builds in %s.", _UNQUOTABLE, kernels, root)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root / "inductor")
    return {"cpp_cache_precompile_headers": False} if _BREAKS_COMMAND.search(headers) else {}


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
    # AOTAutograd would make a symbol of an integer input again.
    fixed = {
        node: value
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        if isinstance(value, int)
    }
    for user in {user for node in fixed for user in node.users}:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda node: fixed.get(node, node))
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
            "A piece needs AOTAutograd's runtime wrappers, which a stored program lacks; its outputs may "
            "alias each other. Change splitting_ops, or use mode 2."
        )
    return output
