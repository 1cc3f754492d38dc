"""Turns a recipe's body into a Python function, which the compiler then traces like any model's code."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops import reference
from model_executor.layers.context import BuildContext
from model_executor.models.recipe.data import Body, Json

# In 16 bits, these round no more than the layers around them. Every other ATen op is given fp32.
_NARROW_OPS = ("reshape", "slice", "select", "permute", "expand", "repeat", "cat", "clone", "add", "mul")


class Functions:
    """The ops that a body may name beside ATen's. Kernels get their rows in the type of the activations."""

    def __init__(self, context: BuildContext) -> None:
        self._ops, self._dtype, self.all_reduce = context.ops, context.activation_dtype, context.all_reduce

    getitem = staticmethod(operator.getitem)
    activate = staticmethod(reference.activate)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._ops.layer_op("rms_norm")(x.to(self._dtype), weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(self._dtype)

    def gated_activation(self, x: Tensor, activation: str) -> Tensor:
        return self._ops.gate_op(activation)(x, activation)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self._ops.kernel("top_k")(x.float(), k)

    def embedding(self, ids: Tensor, table: Tensor) -> Tensor:
        return F.embedding(ids, table)

    def spread(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.expand(rows.shape[0], *x.shape)


def widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


def as_function(body: Body, parts: Sequence[Json], is_narrow: bool) -> Callable[..., Any]:
    """Takes the stage, the inputs, the batch and the stage's caches.

    Its file and lines are those of the model's own code, so tracebacks and `explain` point there.
    """
    caches = [index for index, part in enumerate(parts) if "cache" in part]
    inputs = [f"v{number}" for number in range(int(body.num_inputs))]
    lines = [f"def forward({', '.join(['self', *inputs, 'batch', 'caches'])}):"]
    for number, (op, args, kwargs, _) in enumerate(body.statements, len(inputs)):
        widens = is_narrow and op.startswith("aten.") and op.split(".")[1] not in _NARROW_OPS
        given = [_source(value, widens) for value in args]
        given += [f"{_identifier(name)}={_source(value, widens)}" for name, value in kwargs.items()]
        if op == "part":
            function, given = f"self.p{int(args[0])}", given[1:]
            given += ["batch", f"caches[{caches.index(args[0])}]"] if args[0] in caches else []
            given += ["batch"] if parts[args[0]]["kind"] == "encoder_attention" else []
        elif op.startswith("aten."):
            function = "torch.ops." + ".".join(map(_identifier, op.split(".")))
        else:
            function = f"self.functions.{_identifier(op)}"
        lines.append(f"    v{number} = {function}({', '.join(given)})")
    lines.append(f"    return {', '.join(f'v{int(number)}' for number in body.outputs)}")

    tree: Any = ast.parse("\n".join(lines))
    line = next((each.line for each in body.statements if each.line), 1)
    for node in ast.walk(tree):
        _place(node, line)
    for statement, node in zip(body.statements, tree.body[0].body, strict=False):
        line = statement.line or line
        for inner in ast.walk(node):
            _place(inner, line)
    scope: dict[str, Any] = {"torch": torch, "widened": widened, "__name__": __name__}
    exec(compile(tree, body.file or "<recipe>", "exec"), scope)
    return scope["forward"]


def _place(node: Any, line: int) -> None:
    node.lineno = node.end_lineno = line
    node.col_offset = node.end_col_offset = 0


def _identifier(name: str) -> str:
    if not name.isidentifier() or (name.startswith("__") and name not in ("__and__", "__or__")):
        raise ValueError(f"a recipe cannot name {name!r}")
    return name


def _source(value: Any, widens: bool) -> str:
    """Nothing of a recipe is run as text: it has only numbers, literals and checked names."""
    match value:
        case list():
            return f"[{', '.join(_source(item, widens) for item in value)}]"
        case {"value": int(number)}:
            return f"widened(v{number})" if widens else f"v{number}"
        case {"value": str(name)}:
            return f"batch.{_identifier(name)}"
        case {"torch": str(name)}:
            return f"torch.{_identifier(name)}"
        case {"float": str(text)}:
            return f"float({text!r})"
    return repr(value)
