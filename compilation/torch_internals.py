"""Every private torch API that the project uses, so that a torch upgrade has one place to look.

Dynamo and Inductor take seconds to import and a warm start needs neither, so functions import them as needed.
"""

import contextlib
import importlib
import inspect
import logging
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    import sympy

__all__ = ["OpOverload", "tree_leaves", "tree_map_only"]

empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

assert_size_stride = torch._C._dynamo.guards.assert_size_stride
# As as_strided, with an offset from the tensor's own, and unseen by the dispatcher.
reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
# A context in which no OpInterceptor sees the ops.
not_intercepted = torch._C._DisableTorchDispatch

# Whether torch.profiler is recording this thread.
profiler_enabled = torch._C._autograd._profiler_enabled


class OpInterceptor(TorchDispatchMode):
    """While entered, every op of this thread goes to `intercept`, where ops run as usual."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that would hide this from Dynamo imports it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.intercept(op, args, kwargs or {})

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def fake_kernel_files(op: OpOverload) -> list[Path]:
    """The Python source that gives the op's output shapes, if it has any."""
    registered = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
        fake = definition._abstract_fn
    else:
        fake = registered and inspect.unwrap(registered.func)
    paths = [Path(fake.__code__.co_filename)] if hasattr(fake, "__code__") else []
    return [path for path in paths if path.is_file()]


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it allocated."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


# Symbolic shapes


@contextlib.contextmanager
def sizes_may_be_one() -> Iterator[None]:
    """Torch otherwise assumes that a dynamic size is at least 2, and keeps no guard that says so."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def new_fake_mode() -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)


def new_size(fake_mode: Any, name: str, hint: int, least: int = 1) -> torch.SymInt:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source, shape_env = ConstantSource(name), fake_mode.shape_env
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=least < 2)
    size = shape_env.create_symintnode(symbol, hint=hint, source=source)
    torch._check(size >= least)
    return size


def expression(size: Any) -> "sympy.Expr":
    """A size as it was made: later guards may have equated its symbols with others."""
    import sympy

    return size.node._expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def evaluate(formula: "sympy.Expr", values: Mapping["sympy.Expr", Any]) -> Any:
    """With ints or symbolic sizes for its symbols."""
    return as_function(formula, list(values))(*values.values())


def as_function(formula: "sympy.Basic", symbols: Sequence["sympy.Expr"]) -> Callable[..., Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    source = f"lambda {', '.join(map(str, symbols))}: {as_python(formula)}"
    return eval(source, {**SYMPY_INTERP, "max": torch.sym_max, "min": torch.sym_min})


def as_python(formula: "sympy.Basic") -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(formula)


def shape_guards(fake_mode: Any) -> list[tuple["sympy.Basic", str]]:
    """Everything that was assumed about sizes, and where."""
    shape_env = fake_mode.shape_env
    guards = [(guard.expr, str(guard.sloc)) for guard in shape_env.guards]
    asserts = [entry.expr for entries in shape_env.deferred_runtime_asserts.values() for entry in entries]
    return guards + [(formula, "a runtime assertion") for formula in asserts]


def watch_guards(fake_mode: Any, notice: Callable[["sympy.Basic"], object]) -> None:
    """Calls `notice` with each guard, from within the code that makes it."""

    class Watched(list):
        def append(self, guard: Any) -> None:
            super().append(guard)
            notice(guard.expr)

    fake_mode.shape_env.guards = Watched(fake_mode.shape_env.guards)


def holds_by_bounds(formula: "sympy.Basic", bounds: Mapping["sympy.Expr", tuple[int, int]]) -> bool:
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    return bool(bound_sympy(formula, {symbol: ValueRanges(*ends) for symbol, ends in bounds.items()}).lower)


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback of each error that they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def without_writes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For `to_aten`: what it would write in place, it computes anew. Sizes stay symbolic in every op."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    def run(*inputs: Tensor) -> Tensor:
        with enable_python_dispatcher():
            return dispatch_functionalize(function, FunctionalTensorMode())(*inputs)

    return run


def graph_being_traced() -> fx.Graph:
    """Inside `to_aten`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def to_aten(
    function: Callable[..., Any], inputs: Sequence[Any], fake_mode: Any, decompositions: Any = None
) -> fx.GraphModule:
    """Traces down to ATen and custom ops. Writes stay writes, in program order."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with fake_mode, fx.traceback.preserve_node_meta():
        return make_fx(function, decompositions, _allow_non_fake_inputs=True)(*inputs)


# Dynamo


def import_dynamo() -> None:
    """With the part that its first trace would import."""
    importlib.import_module("torch._dynamo.repro.after_dynamo")


def import_inductor() -> None:
    importlib.import_module("torch._inductor.compile_fx")


def mark_dynamic(tensor: Tensor) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, 0)


def find_backend(name: str) -> Callable[..., Any] | None:
    from torch._dynamo import list_backends, lookup_backend

    return lookup_backend(name) if name in list_backends(exclude_tags=()) else None


def tracing_fake_mode() -> Any:
    """For a backend, while Dynamo calls it."""
    return torch._guards.TracingContext.get().fake_mode


def traced_code() -> list[CodeType]:
    """For a backend, while Dynamo calls it."""
    return list(torch._guards.TracingContext.get_traced_code() or ())


@contextlib.contextmanager
def dynamo_settings(on_bytecode: Callable[..., None] | None = None) -> Iterator[None]:
    from torch._dynamo import config
    from torch._dynamo.convert_frame import register_bytecode_hook

    with contextlib.ExitStack() as stack:
        # With the collector paused, Dynamo's collection of young objects would walk all of torch.
        settings = {"specialize_float": True, "suppress_errors": False, "run_gc_after_compile": False}
        stack.enter_context(config.patch(settings))
        stack.enter_context(sizes_may_be_one())
        if on_bytecode is not None:
            stack.callback(register_bytecode_hook(on_bytecode).remove)
        yield


def compiler_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import TorchDynamoException
    from torch._inductor.exc import CppCompileError

    return TorchDynamoException, CppCompileError


# Inductor


@dataclass(frozen=True)
class InductorOutput:
    source: str
    constants: Mapping[str, Tensor]
    # Counted after AOTAutograd, which may change them.
    num_inputs: int
    num_outputs: int


def inductor_options() -> set[str]:
    from torch._inductor import list_options

    return set(list_options())


def inductor_folders() -> tuple[str, str]:
    """Where it builds kernels, and where it precompiles headers whatever the first is set to."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    # The second is fixed when this module is imported, which is slow.
    codecache = sys.modules.get("torch._inductor.codecache")
    return cache_dir(), codecache._HEADER_DIR if codecache else default_cache_dir()


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], fake_mode: Any, options: Mapping[str, Any]
) -> InductorOutput:
    """Takes ownership of the module. Its C++ kernels are left for `build_cpp`."""
    from torch._functorch import config as aot_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    outputs = []

    def compile_and_keep(graph: fx.GraphModule, graph_inputs: Sequence[Any], **kwargs: Any) -> Any:
        num_outputs = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        compiled: Any = compile_fx_inner(graph, graph_inputs, **kwargs)
        outputs.append(
            InductorOutput(compiled.source_code, compiled.constants or {}, len(graph_inputs), num_outputs)
        )
        return compiled

    # Their keys miss changes to a custom op's schema, and our own cache makes them redundant.
    no_caches = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        torch.no_grad(),
        torch._guards.tracing(torch._guards.TracingContext(fake_mode)),
        aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        _cpp_kernels_left_unbuilt(),
    ):
        compile_fx(module, inputs, inner_compile=compile_and_keep, config_patches={**options, **no_caches})
    (output,) = outputs
    return output


@contextlib.contextmanager
def _cpp_kernels_left_unbuilt() -> Iterator[None]:
    """Inductor would wait for each piece's kernels before it starts on the next piece."""
    from unittest import mock

    from torch._inductor.async_compile import AsyncCompile

    build, thread = AsyncCompile.cpp_pybinding, threading.current_thread()

    def skip(*args: Any, **kwargs: Any) -> Any:
        return None if threading.current_thread() is thread else build(*args, **kwargs)

    with mock.patch.object(AsyncCompile, "cpp_pybinding", skip):
        yield


@contextlib.contextmanager
def cpp_kernel_comments() -> Iterator[dict[str, str]]:
    """Gathers, by kernel, the comment on source nodes that Inductor writes for every launch but C++ ones."""
    from unittest import mock

    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.utils import get_kernel_metadata
    from torch._inductor.virtualized import V

    comments, define = dict[str, str](), CppScheduling.define_kernel

    def define_and_note(scheduling: Any, source: str, nodes: Any, *args: Any, **kwargs: Any) -> str:
        name = define(scheduling, source, nodes, *args, **kwargs)
        # One kernel serves all places that have the same code.
        comments[name] = comments.get(name, "") + get_kernel_metadata(nodes, V.graph.wrapper_code)[0]
        return name

    with mock.patch.object(CppScheduling, "define_kernel", define_and_note):
        yield comments


def build_cpp(source: str, options: Mapping[str, Any], run: Callable[[list[str]], None]) -> Path:
    """Builds a library with Inductor's flags and through its cache. `run` is given each command."""
    from unittest import mock

    from torch._inductor import config
    from torch._inductor.codecache import CppPythonBindingsCodeCache
    from torch._inductor.cpp_builder import CppBuilder

    their_build, thread = CppBuilder.build, threading.current_thread()

    def build(builder: Any) -> None:
        if threading.current_thread() is not thread:
            return their_build(builder)
        Path(builder.get_target_file_path()).parent.mkdir(parents=True, exist_ok=True)
        return run(shlex.split(builder.get_command_line()))

    # Inductor wants one function of this name to bind.
    source += '\nextern "C" void kernel(int64_t) {}\n'
    with config.patch(dict(options)), mock.patch.object(CppBuilder, "build", build):
        return Path(CppPythonBindingsCodeCache.load_pybinding(["int64_t"], source).__self__.__file__)


def load_with_inductor(source: str, constants: Mapping[str, Tensor]) -> Callable[[list[Any]], Any]:
    """Into a module of its own, which no other engine shares."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs=dict(constants)).call


def extern_kernel(name: str) -> Callable[..., Any]:
    from torch._inductor.select_algorithm import extern_kernels

    return getattr(extern_kernels, name)
