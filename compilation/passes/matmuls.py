"""Passes that move the work around a packed matmul into its kernel, where the rows are in the cache anyway.

Each adds to the arguments of one op, `fused_linear`, so they combine freely.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from compilation.descriptions import named_arguments
from compilation.ops import NAMESPACE
from compilation.passes.base import GraphPass, PassContext
from compilation.passes.matching import is_size, writes
from compilation.shapes import type_of
from compilation.splitting import op_name
from compilation.torch_internals import OpOverload

_ROW_WISE = (
    "fused_linear",
    "rms_norm",
    "add_rms_norm",
    "gated_activation",
    "quantize_activations",
    "add_lora",
    "all_reduce",
)


def _our_op(node: Any) -> str | None:
    name = op_name(node) if isinstance(node, fx.Node) else None
    return name.partition("::")[2] if name and name.startswith(f"{NAMESPACE}::") else None


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """By name, less those that are None."""
    given = named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    return {name: value for name, value in given.items() if value is not None}


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_size(user)]


def _can_move(node: fx.Node, reader: fx.Node) -> bool:
    """Whether the work of `node` can wait for `reader`, and be done there alone."""
    if list(node.users) != [reader]:
        return False
    while (node := node.next) is not reader:
        if writes(node):
            return False
    return True


class MatmulPass(GraphPass):
    """Every value keeps its type, so `run_pass` need not work them out again."""

    def apply(self, module: fx.GraphModule, context: PassContext) -> int:
        # Only the kernels that pack weights have the op.
        return self.rewrite(module.graph, context) if context.ops.panel_width else 0

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        raise NotImplementedError

    def matmuls(self, graph: fx.Graph) -> list[fx.Node]:
        return [node for node in graph.nodes if _our_op(node) == "fused_linear"]

    def extend(self, matmul: fx.Node, **more: Any) -> None:
        arguments = {**arguments_of(matmul), **more}
        matmul.args = tuple(arguments.pop(name) for name in ("x", "weight", "part_features"))
        matmul.kwargs = arguments

    def absorb_norm(self, matmul: fx.Node) -> bool:
        return self._absorb(matmul, "rms_norm", lambda norm: {"norm": norm["weight"], "eps": norm["eps"]})

    def absorb_rounding(self, matmul: fx.Node) -> bool:
        return self._absorb(matmul, "quantize_activations", lambda _: {"quantize": True})

    def _absorb(self, matmul: fx.Node, op: str, options: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
        """Takes over the call of `op` that makes the matmul's rows."""
        ours = arguments_of(matmul)
        if "norm" in ours or _our_op(ours["x"]) != op or not _can_move(ours["x"], matmul):
            return False
        if ours.get("residual") is ours["x"]:
            return False
        theirs = arguments_of(ours["x"])
        self.extend(matmul, x=theirs["x"], **options(theirs))
        matmul.graph.erase_node(ours["x"])
        return True


class FuseLoraMatmul(MatmulPass):
    """It takes the rounding and the gate along: an adapter reads the rows before one, and feeds the other."""

    name = "fuse_lora_matmul"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        return sum(map(self._fuse, self.matmuls(graph)))

    def _fuse(self, matmul: fx.Node) -> bool:
        adder, ours = next(iter(matmul.users), None), arguments_of(matmul)
        if adder is None or _our_op(adder) != "add_lora" or not _can_move(matmul, adder):
            return False
        adapters = arguments_of(adder)
        base, rows = adapters.pop("base"), adapters.pop("x")
        if base is not matmul or any(map(ours.get, ("norm", "activation", "residual", "slots"))):
            return False
        if ours["x"] is not rows and not (_rounded_from(matmul) is rows and self.absorb_rounding(matmul)):
            return False
        self._take_over(matmul, adder, **adapters)
        gate = next(iter(matmul.users), None)
        two_parts = len(ours["weight"].meta["val"]) == 2 and "input_scales" not in ours
        if gate is not None and _our_op(gate) == "gated_activation" and two_parts and _can_move(matmul, gate):
            self._take_over(matmul, gate, activation=arguments_of(gate)["activation"])
        return True

    def _take_over(self, matmul: fx.Node, reader: fx.Node, **more: Any) -> None:
        reader.prepend(matmul)
        self.extend(matmul, **more)
        matmul.meta["val"] = reader.meta["val"]
        reader.replace_all_uses_with(matmul)
        matmul.graph.erase_node(reader)


class FuseResidualMatmul(MatmulPass):
    name = "fuse_residual_matmul"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        return sum(self._fuse(matmul, context) for matmul in self.matmuls(graph))

    def _fuse(self, matmul: fx.Node, context: PassContext) -> bool:
        adder = next(iter(matmul.users), None)
        plain = adder is not None and adder.target is torch.ops.aten.add.Tensor and not adder.kwargs
        if adder is None or not (plain or _our_op(adder) == "add_rms_norm"):
            return False
        others = [term for term in adder.args[:2] if term is not matmul and isinstance(term, fx.Node)]
        if len(others) != 1 or type_of(others[0].meta["val"]) != type_of(matmul.meta["val"]):
            return False
        if "residual" in arguments_of(matmul) or not _can_move(matmul, adder):
            return False
        adder.prepend(matmul)
        self.extend(matmul, residual=others[0])
        if plain:
            adder.replace_all_uses_with(matmul)
        else:
            self._keep_the_norm(adder, matmul, context)
        matmul.graph.erase_node(adder)
        return True

    def _keep_the_norm(self, adder: fx.Node, total: fx.Node, context: PassContext) -> None:
        with adder.graph.inserting_before(adder):
            norm = adder.graph.call_function(context.ops.kernel("rms_norm"), (total, *adder.args[2:]))
        norm.meta = {**adder.meta, "val": adder.meta["val"][0]}
        for item in list(adder.users):
            item.replace_all_uses_with(total if item.args[1] else norm)
            adder.graph.erase_node(item)


class FuseNormMatmul(MatmulPass):
    name = "fuse_norm_matmul"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        return sum(map(self.absorb_norm, self.matmuls(graph)))


def _rounded_from(matmul: fx.Node) -> fx.Node | None:
    source = arguments_of(matmul)["x"]
    return arguments_of(source)["x"] if _our_op(source) == "quantize_activations" else None


def _is_normalised(node: fx.Node) -> bool:
    first_result = node.target is operator.getitem and not node.args[1]
    return _our_op(node) == "rms_norm" or (first_result and _our_op(node.args[0]) == "add_rms_norm")


class FuseNormQuant(MatmulPass):
    """RMSNorm, rounding to int8 and the matmul become one kernel."""

    name = "fuse_norm_quant"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        count = 0
        for matmul in self.matmuls(graph):
            rows = _rounded_from(matmul)
            if rows and _is_normalised(rows) and self.absorb_rounding(matmul):
                self.absorb_norm(matmul)
                count += 1
        return count


class FuseActQuant(MatmulPass):
    """The matmul rounds any other rows itself: the gated activation's, and attention's."""

    name = "fuse_act_quant"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        matmuls = [
            node for node in self.matmuls(graph) if (x := _rounded_from(node)) and not _is_normalised(x)
        ]
        return sum(map(self.absorb_rounding, matmuls))


class DropUnsampledRows(MatmulPass):
    """After the last attention no row affects another, and most rows of a prompt are never read."""

    name = "drop_unsampled_rows"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        inputs = graph.find_nodes(op="placeholder")
        needed = next(
            (node for node in inputs if node.meta.get("input") == ("state", context.needed_rows)), None
        )
        if needed is None:
            return 0
        tail = {graph.output_node()}
        for node in reversed(graph.nodes):
            used = node.users or node.target is operator.getitem
            if used and tail.issuperset(_readers(node)) and _is_row_wise(node):
                tail.add(node)
        matmuls = [node for node in self.matmuls(graph) if node in tail]
        for matmul in matmuls:
            self.extend(matmul, needed=needed)
        return len(matmuls)


def _is_row_wise(node: fx.Node) -> bool:
    """Whether row i of its result depends on row i alone of each input that another op made."""
    if node.target is operator.getitem or _our_op(node) in _ROW_WISE:
        return True
    if not isinstance(node.target, OpOverload) or writes(node):
        return False
    value = node.meta.get("val")
    sources = [source.meta["val"] for source in node.all_input_nodes if source.op != "placeholder"]
    same_rows = isinstance(value, Tensor) and all(
        isinstance(x, Tensor) and x.ndim == value.ndim == 2 and type_of(x.shape[0]) == type_of(value.shape[0])
        for x in sources
    )
    over_features = node.target is torch.ops.aten.mean.dim and node.args[1] in ([-1], [1])
    return bool(same_rows) and (torch.Tag.pointwise in node.target.tags or over_features)


class TuneKernels(MatmulPass):
    """The choice becomes an argument of each matmul, and so is stored and dumped with the code."""

    name = "tune_kernels"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        if context.tune_matmuls is None:
            return 0
        tuning, matmuls = list(context.tune_matmuls()), self.matmuls(graph)
        for matmul in matmuls:
            self.extend(matmul, tuning=tuning)
        return len(matmuls)
