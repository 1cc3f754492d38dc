"""One Dynamo trace of a whole module, in a form that runs without Dynamo."""

import logging
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from compilation import torch_internals
from compilation.dump import Dump
from compilation.errors import CompilationError, UnprovenGuardError
from compilation.program import InputName, module_state
from compilation.repeats import Repeats
from compilation.shapes import Dim, SymbolicSizes, prove_guards

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Traceable:
    """A module that takes tensors and returns one. Each argument's first size is dynamic."""

    module: nn.Module
    examples: Sequence[Tensor]
    dims: Sequence[Dim]
    # The dim by which sizes are compiled and graphs captured.
    tokens: Dim
    # Returns once no other thread uses the module: tracing patches every module of the process.
    wait_until_idle: Callable[[], object] = lambda: None
    # Files that generated code names as its source, though nothing in them runs.
    quoted_files: Collection[Path] = ()
    # True of code without branches. That one token is special then shows only in how torch picks strides.
    is_straight: bool = False
    # What a dump calls an argument, by its index, or a tensor of the module, if not by its path.
    shown_names: Callable[[], Mapping[Any, str]] = dict

    def to_prove(self, dim: Dim) -> Dim:
        """The sizes for which the model's guards must hold."""
        return replace(dim, low=min(2, dim.high)) if self.is_straight and dim == self.tokens else dim

    def hints(self) -> dict[Dim, int]:
        return {dim: len(example) for dim, example in zip(self.dims, self.examples, strict=True)}


@dataclass(frozen=True)
class Trace:
    graph: fx.GraphModule
    inputs: list[InputName]
    source_files: set[Path]
    # What `backend` made of the graph, if there was one.
    compiled: Callable[..., Any] | None


class Lowered(NamedTuple):
    """The trace in ATen ops, with one symbol for each dim."""

    module: fx.GraphModule
    inputs: list[InputName]
    sizes: SymbolicSizes
    source_files: set[Path]


def entry_point(module: nn.Module) -> Callable[..., Tensor]:
    """With a code object of its own, since Dynamo keeps its cache and its recompile limit there."""

    def forward(*tensors: Tensor) -> Tensor:
        return module(*tensors)

    return types.FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)


def trace(target: Traceable, dump: Dump, backend: Callable[..., Any] | None = None) -> Trace:
    traces = []
    marker = torch.empty(0)

    def capture(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        dump.graph("traced_graph", graph)
        names, dims = _name_inputs(target, graph, inputs)
        fake_mode = torch_internals.tracing_fake_mode()
        files = {Path(code.co_filename) for code in torch_internals.traced_code()}
        outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        compiled = backend(graph, inputs) if backend else None
        prove_guards(fake_mode, {symbol: target.to_prove(dim) for symbol, dim in dims.items()}, "the model")
        traces.append(Trace(graph, names, files, compiled))
        return lambda *_: [marker] * outputs if outputs == 1 else _refuse_side_effects()

    for example in target.examples:
        torch_internals.mark_dynamic(example)
    # Dynamo keeps its backends for good, and this one would keep the weights.
    weak_capture = weakref.ref(capture)
    try:
        with torch.no_grad(), torch_internals.dynamo_settings(dump.bytecode):
            compile_once = torch.compile(
                entry_point(target.module),
                backend=lambda graph, inputs: _call_weak(weak_capture, graph, inputs),
                fullgraph=True,
                dynamic=False,
            )
            result = compile_once(*target.examples)
    except torch_internals.compiler_errors() as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, CompilationError):
            raise cause from None
        raise CompilationError(
            f"The model cannot be traced as one graph; -O0 runs it eagerly.\n{error}"
        ) from error
    if not traces:
        raise CompilationError("torch.compile is turned off in this environment; turn it on, or use -O0.")
    if result is not marker:
        _refuse_side_effects()
    return traces[0]


def _call_weak(function: Callable[[], Any], *arguments: Any) -> Any:
    return function()(*arguments)


def _refuse_side_effects() -> None:
    raise CompilationError(
        "To be compiled, a forward pass must return one tensor and store none in Python objects."
    )


def _name_inputs(
    target: Traceable, graph: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[list[InputName], dict[Any, Dim]]:
    """Says where each input of the graph comes from, and which dim each of Dynamo's symbols stands for."""
    known = {id(tensor): InputName("state", name) for name, tensor in module_state(target.module).items()}
    known |= {id(tensor): InputName("argument", index) for index, tensor in enumerate(target.examples)}
    nodes = graph.graph.find_nodes(op="placeholder")
    arguments = {}
    for node, value in zip(nodes, inputs, strict=True):
        name = known.get(id(value))
        size = node.meta["example_value"].shape[0] if name and name.kind == "argument" else None
        if name and isinstance(size, torch.SymInt):
            arguments[torch_internals.expression(size)] = int(name.key)
    names = []
    for node, value in zip(nodes, inputs, strict=True):
        if isinstance(value, torch.SymInt) and torch_internals.expression(value) in arguments:
            names.append(InputName("size", arguments[torch_internals.expression(value)]))
        elif id(value) in known:
            names.append(known[id(value)])
        else:
            raise CompilationError(f"The model reads {node.name}, which is no argument, parameter or buffer.")
    return names, {symbol: target.dims[index] for symbol, index in arguments.items()}


def trace_to_aten(target: Traceable, dump: Dump) -> Lowered:
    """The module must be idle."""
    repeats = Repeats(target.module)
    if repeats.originals:
        try:
            with repeats.marked():
                traced = trace(target, dump)
            return _lower(target, traced, repeats)
        except CompilationError as error:
            if isinstance(error, UnprovenGuardError):
                raise
            logger.info("Tracing every layer, as one cannot stand for the rest: %.200s", error)
    return _lower(target, trace(target, dump), Repeats())


def _lower(target: Traceable, traced: Trace, repeats: Repeats) -> Lowered:
    state = module_state(target.module)
    with torch_internals.sizes_may_be_one():
        sizes = SymbolicSizes(target.hints())
        size_names = {dim: InputName("size", target.dims.index(dim)) for dim in sizes.sizes}
        values = {name: sizes.sizes[dim] for dim, name in size_names.items()}
        for index, (example, dim) in enumerate(zip(target.examples, target.dims, strict=True)):
            values[InputName("argument", index)] = sizes.fake(example, dim)
        values |= {InputName("state", name): sizes.fake(tensor) for name, tensor in state.items()}
        # Dynamo has a size for each argument, and we have one for each dim.
        wanted = [
            size_names[target.dims[int(name.key)]] if name.kind == "size" else name for name in traced.inputs
        ]

        def run(*inputs: Any) -> Any:
            by_name = dict(zip(values, inputs, strict=True))
            return fx.Interpreter(traced.graph).run(*(by_name[name] for name in wanted))

        module = torch_internals.to_aten(run, list(values.values()), sizes.fake_mode)
    sizes.dims = {symbol: target.to_prove(dim) for symbol, dim in sizes.dims.items()}
    sizes.prove_guards("the model")
    nodes = dict(zip(values, module.graph.find_nodes(op="placeholder"), strict=True))
    for name, node in nodes.items():
        node.meta["input"] = name
    repeats.expand(
        module.graph, {id(tensor): nodes[InputName("state", name)] for name, tensor in state.items()}
    )
    return Lowered(module, list(values), sizes, traced.source_files.difference(target.quoted_files))
