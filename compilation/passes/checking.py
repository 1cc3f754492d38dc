"""Runs a pass, and holds it to the shapes and dtypes that it found."""

from typing import Any

from torch import Tensor, fx

from compilation.descriptions import describe_value, op_label
from compilation.errors import CompilationError
from compilation.passes.base import GraphPass, PassContext
from compilation.passes.matmuls import MatmulPass
from compilation.passes.noops import EliminateNoops
from compilation.passes.pattern import PatternPass
from compilation.shapes import SymbolicSizes, type_of


def run_pass(
    graph_pass: GraphPass, module: fx.GraphModule, context: PassContext, sizes: SymbolicSizes
) -> int:
    # These compare the types of each rewrite themselves.
    checks_itself = type(graph_pass).apply in (PatternPass.apply, EliminateNoops.apply, MatmulPass.apply)
    calls = {} if checks_itself else {node: _call(node) for node in module.graph.nodes}
    result = _result(module.graph)
    try:
        matches = graph_pass.apply(module, context)
        if not isinstance(matches, int):
            raise TypeError(f"apply must return the number of places that it changed, not {matches!r}")
        module.graph.lint()
        if not checks_itself:
            with sizes.fake_mode:
                _update_values(module, calls, sizes)
        _require_same("the model's output", result, _result(module.graph))
    except Exception as error:
        raise CompilationError(
            f"The pass {graph_pass.name} failed: {type(error).__name__}: {error}"
        ) from error
    sizes.prove_guards(f"the pass {graph_pass.name}")
    return matches


def _call(node: fx.Node) -> tuple[Any, ...]:
    return node.target, node.args, node.kwargs


def _result(graph: fx.Graph) -> Any:
    return [node.meta["val"] for node in graph.output_node().all_input_nodes]


def _update_values(module: fx.GraphModule, calls: dict[fx.Node, Any], sizes: SymbolicSizes) -> None:
    """Works out the fake value of each new or changed node, and of those that depend on its layout."""
    stale: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or (calls.get(node) == _call(node) and node not in stale):
            continue
        if node.op == "get_attr":
            value = sizes.fake(getattr(module, node.target))
        elif node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            value = node.target(*args, **kwargs)
        else:
            raise ValueError(f"it added a {node.op} node; call an op of torch.ops instead")
        if node in calls:
            _require_same(f"the result of {op_label(node)}", node.meta.get("val"), value)
        if type_of(value) != type_of(node.meta.get("val")):
            stale.update(node.users)
        node.meta["val"] = value


def _require_same(what: str, before: Any, after: Any) -> None:
    if _shape_and_dtype(before) != _shape_and_dtype(after):
        raise ValueError(f"it changed {what} from {describe_value(before)} to {describe_value(after)}")


def _shape_and_dtype(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_shape_and_dtype(item) for item in value]
    return (value.dtype, type_of(value.shape)) if isinstance(value, Tensor) else type_of(value)
