"""Short names for the nodes and values of a graph, and the places in the model that they come from."""

import functools
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, fx

from compilation.torch_internals import OpOverload, schema

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_PLUMBING = (
    "torch/",
    "compilation/tracing.py",
    "compilation/repeats.py",
    "model_executor/models/recipe/program.py",
    "model_executor/runner/signature.py",
)
# The arguments of fused_linear that add work to the matmul or change it, in the order in which they act.
_FUSED = ("needed", "centered", "norm", "input_scales", "quantize", "slots", "activation", "residual")


class Frame(NamedTuple):
    path: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{_short_path(self.path)}:{self.line}"


@functools.cache
def _short_path(file: str) -> str:
    """From the import path down, so that it reads the same on every machine."""
    path = Path(file)
    roots = (Path(__file__).parents[1], *(Path(entry).absolute() for entry in sys.path))
    names = (path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root))
    return min(names, key=len, default=path.name)


def frames(node: fx.Node) -> list[Frame]:
    """The calls that made the node, innermost first."""
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    stack = (Frame(path, int(line), function) for path, line, function in reversed(found))
    return [frame for frame in stack if not frame.place.startswith(_PLUMBING)]


def model_frame(node: fx.Node) -> Frame | None:
    """The innermost line of the model itself, as against that of an op's reference."""
    return next((frame for frame in frames(node) if not frame.place.startswith("compilation/")), None)


def op_label(node: fx.Node) -> str:
    if node.op != "call_function":
        return "the output" if node.op == "output" else "an input"
    if not hasattr(node.target, "overloadpacket"):
        return getattr(node.target, "__name__", str(node.target))
    return str(node.target).removesuffix(".default")


def op_family(label: str) -> str:
    """Without its namespace and overload, as in "add" for aten.add.Tensor."""
    return label.split(".")[1] if "." in label else label


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in schema(op).arguments), args, strict=False)), **kwargs}


def fused_work(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """What tells one call of fused_linear from another, as in " +norm +silu". Empty for any other op."""
    if not isinstance(op, OpOverload) or schema(op).name != "compiled_llm::fused_linear":
        return ""
    given = named_arguments(op, args, kwargs)
    if given.get("centered"):  # its weight is no further work
        given["norm"] = None
    used = (name for name in _FUSED if isinstance(given.get(name), Tensor) or given.get(name))
    labels = {"activation": given.get("activation"), "slots": "lora", "centered": "layer_norm"}
    return "".join(f" +{labels.get(name, name)}" for name in used)


def describe_call(node: fx.Node) -> str:
    """With _ for each value that it reads, as in aten.pow.Tensor_Scalar(_, 2)."""
    if node.op != "call_function":
        return op_label(node)
    keywords = (f"{name}={describe_value(value)}" for name, value in node.kwargs.items())
    return f"{op_label(node)}({', '.join([*map(describe_value, node.args), *keywords])})"


def describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{describe_value(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe_value, value))}]"
    return "_" if isinstance(value, fx.Node) else str(value)
