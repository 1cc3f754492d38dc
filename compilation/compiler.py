"""The way in: compiles a module as its config's mode says."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compilation import torch_internals
from compilation.builder import ProgramBuilder
from compilation.cache.dependencies import check_dependencies
from compilation.cache.factors import library_factors, package_checksum
from compilation.cache.outside_sources import outside_sources
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig, CompilationMode, code_shaping_values
from compilation.dump import Dump
from compilation.inductor import import_object, inductor_settings, require_toolchain
from compilation.native.launch import Launcher
from compilation.passes import PassContext
from compilation.passes.selection import select_passes
from compilation.piece_code import PieceLoader
from compilation.program import Program, StoredProgram, bind_inputs, module_state
from compilation.report import CompileReport
from compilation.tracing import Traceable, entry_point, trace

logger = logging.getLogger(__name__)

Forward = Callable[..., Tensor]


class Compiler:
    def __init__(
        self, config: CompilationConfig, cache: CompileCache, report: CompileReport, kind: str = "program"
    ) -> None:
        """`kind` is that of its entries in the cache."""
        self._config, self._cache, self._report, self._kind = config, cache, report, kind
        self._dump = Dump(config.debug_dump_path)
        self._dump.data("compilation_key", code_shaping_values(config))

    def compile(
        self,
        target: Traceable,
        context: PassContext,
        factors: Mapping[str, Any],
        packages: Sequence[str] = (),
    ) -> Forward:
        """`factors`, and the source of `packages`, are what else decides the traced code."""
        if self._config.mode is CompilationMode.NONE:
            return target.module
        if self._config.mode is CompilationMode.VLLM_COMPILE:
            return self._program(target, context, factors, ["compilation", *packages])
        backend = self._torch_backend(context.device)
        target.wait_until_idle()
        if self._config.mode is CompilationMode.STOCK_TORCH_COMPILE:
            return self._with_guards(target, backend)
        with self._report.timing("compile"):
            traced = trace(target, self._dump, backend)
        state, compiled = module_state(target.module), traced.compiled
        assert compiled is not None
        return lambda *arguments: compiled(*bind_inputs(traced.inputs, state, arguments))[0]

    def _torch_backend(self, device: torch.device) -> Callable[..., Any]:
        name = self._config.backend
        backend = torch_internals.find_backend(name) or import_object(name, "backend")
        if name == "inductor":
            backend = functools.partial(backend, config_patches=inductor_settings(self._config, device))

        def counted(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            self._report.compilations += 1
            return backend(graph, inputs)

        return counted

    def _with_guards(self, target: Traceable, backend: Callable[..., Any]) -> Forward:
        def dumped(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            self._dump.graph("traced_graph", graph)
            return backend(graph, inputs)

        compiled = torch.compile(entry_point(target.module), backend=dumped, fullgraph=True, dynamic=False)

        def forward(*arguments: Tensor) -> Tensor:
            for argument in arguments:  # a failed guard compiles again, and that must stay dynamic too
                torch_internals.mark_dynamic(argument)
            with torch.no_grad(), torch_internals.dynamo_settings(self._dump.bytecode):
                return compiled(*arguments)

        with self._report.timing("compile"):
            forward(*target.examples)
        return forward

    def _program(
        self, target: Traceable, context: PassContext, factors: Mapping[str, Any], packages: Sequence[str]
    ) -> Program:
        config, report = self._config, self._report
        passes = select_passes(config)
        hooks = [import_object(path, "inductor_passes") for path in config.inductor_passes.values()]
        classes = {type(part) for part in target.module.modules()}
        classes.update(base for graph_pass in passes for base in type(graph_pass).__mro__)
        key = {
            **factors,
            "compilation": code_shaping_values(config),
            "libraries": library_factors(context.device),
            "dims": {dim.name: [dim.low, dim.high] for dim in target.dims},
            "source": {
                **{package: package_checksum(package) for package in packages},
                **outside_sources([*classes, *hooks], ["torch", *packages]),
            },
        }
        builder = ProgramBuilder(target, config, passes, context, self._dump, report, ["torch", *packages])

        def load(folder: Path) -> Program:
            stored, constants = StoredProgram.read(folder)
            check_dependencies(stored.dependencies)
            constants = {name: tensor.to(context.device) for name, tensor in constants.items()}
            loader = PieceLoader(folder, constants, functools.partial(Launcher.of, self._cache))
            with report.timing("load program"):
                return Program(stored, {**module_state(target.module), **constants}, loader)

        builds_cpp = config.backend == "inductor" and context.device.type == "cpu"
        require_tools = require_toolchain if builds_cpp else lambda: None
        program = self._cache.fetch(self._kind, key, builder.build, load, require_tools)
        report.cache_miss_reason = self._cache.misses.get(self._kind)
        report.cache_hit = report.cache_miss_reason is None
        report.cache_stored = self._kind not in self._cache.unstored
        if report.cache_hit and self._dump.folder:
            logger.info("The compile cache has this program; compiling it again for the dump.")
            no_cache = CompileCache(dataclasses.replace(config, enable_cache=False))
            program = no_cache.fetch(self._kind, key, builder.build, load)
        stored = program.stored
        report.pass_matches = stored.pass_matches
        report.pieces = sum(call.piece not in stored.split_ops for call in stored.calls)
        report.distinct_pieces = len(stored.code) - len(stored.split_ops)
        return program
