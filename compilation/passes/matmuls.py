"""Passes that move the work around a matmul into its kernel, where the rows are in the cache anyway.

Each adds to the arguments of one op, `fused_linear`, so they combine freely.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from compilation.descriptions import named_arguments
from compilation.lineage import hand_over
from compilation.ops import NAMESPACE
from compilation.ops.packing import count_parts
from compilation.passes.base import GraphPass, PassContext
from compilation.passes.matching import is_size, writes
from compilation.shapes import is_dense, type_of
from compilation.splitting import op_name
from compilation.torch_internals import OpOverload

aten = torch.ops.aten
_ROW_WISE = (
    "fused_linear",
    "rms_norm",
    "layer_norm",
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


def _aliases(node: fx.Node) -> set[fx.Node]:
    """The nodes whose memory the inputs of `node` may share."""
    found = {source for source in node.all_input_nodes if not is_size(source)}
    for source in list(found):
        if source.target is operator.getitem or writes(source) or getattr(source.target, "is_view", False):
            found |= _aliases(source)
    return found


def _can_wait(node: fx.Node, reader: fx.Node) -> bool:
    """Whether the inputs of `node` are still the same when `reader` runs."""
    later = node
    while (later := later.next) is not reader:
        if writes(later) and _aliases(later) & _aliases(node):
            return False
    return True


def _can_move(node: fx.Node, reader: fx.Node) -> bool:
    """Whether the work of `node` can wait for `reader`, and be done there alone."""
    return list(node.users) == [reader] and _can_wait(node, reader)


def _has_norm(matmul: fx.Node) -> bool:
    return any(map(arguments_of(matmul).get, ("norm", "centered")))


def _reads_as_rows(matmul: fx.Node, rows: fx.Node) -> bool:
    """Whether it is a matmul that could make `rows` itself, as it needs them for nothing else."""
    if _our_op(matmul) != "fused_linear" or _has_norm(matmul):
        return False
    return [name for name, value in arguments_of(matmul).items() if value is rows] == ["x"]


def _is_layer_norm(node: Any) -> bool:
    """Of each row of a matrix."""
    return node.target is aten.native_layer_norm.default and (
        node.args[0].meta["val"].ndim,
        len(node.args[1]),
    ) == (2, 1)


def _norm_behind(rows: Any) -> tuple[fx.Node, dict[str, Any]] | None:
    """The norm that makes `rows` and no other used value, and the arguments that give a matmul its work."""
    if _our_op(rows) == "rms_norm":
        given = arguments_of(rows)
        return rows, {"x": given["x"], "norm": given["weight"], "eps": given["eps"]}
    if rows.target is not operator.getitem or rows.args[1] or not _is_layer_norm(norm := rows.args[0]):
        return None
    x, _, weight, bias, eps = norm.args
    vectors = {name: node for name, node in (("norm", weight), ("norm_bias", bias)) if node is not None}
    if any(item.users for item in norm.users if item is not rows) or not all(
        is_dense(node.meta["val"]) for node in vectors.values()
    ):
        return None
    return norm, {"x": x, "eps": eps, "centered": True, **vectors}


class MatmulPass(GraphPass):
    """Every value keeps its type, so `run_pass` need not work them out again."""

    # Whether only the kernels that pack weights take the arguments that it adds.
    needs_packing = False

    def apply(self, module: fx.GraphModule, context: PassContext) -> int:
        return self.rewrite(module.graph, context) if context.ops.panel_width or not self.needs_packing else 0

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        raise NotImplementedError

    def matmuls(self, graph: fx.Graph) -> list[fx.Node]:
        return [node for node in graph.nodes if _our_op(node) == "fused_linear"]

    def extend(self, matmul: fx.Node, **more: Any) -> None:
        arguments = {**arguments_of(matmul), **more}
        matmul.args = tuple(arguments.pop(name) for name in ("x", "weight", "part_features"))
        matmul.kwargs = arguments

    def absorb_norm(self, matmul: fx.Node) -> int:
        """Returns the number of matmuls that now apply it: two, where attention and the MLP read one norm."""
        rows = arguments_of(matmul)["x"]
        if (found := _norm_behind(rows)) is None or len(readers := list(rows.users)) > 2:
            return 0
        norm, arguments = found
        if not all(_reads_as_rows(reader, rows) and _can_wait(norm, reader) for reader in readers):
            return 0
        for reader in readers:
            self.extend(reader, **arguments)
        for node in [*norm.users, norm]:
            hand_over(node, *readers)
            matmul.graph.erase_node(node)
        return len(readers)

    def absorb_rounding(self, matmul: fx.Node) -> bool:
        rounded, rows = arguments_of(matmul)["x"], _rounded_from(matmul)
        if rows is None or not _reads_as_rows(matmul, rounded) or not _can_move(rounded, matmul):
            return False
        self.extend(matmul, x=rows, quantize=True)
        hand_over(rounded, matmul)
        matmul.graph.erase_node(rounded)
        return True

    def take_over(self, matmul: fx.Node, reader: fx.Node, **more: Any) -> None:
        reader.prepend(matmul)
        self.extend(matmul, **more)
        matmul.meta["val"] = reader.meta["val"]
        reader.replace_all_uses_with(matmul)
        hand_over(reader, matmul)
        matmul.graph.erase_node(reader)


class FuseLoraMatmul(MatmulPass):
    """It takes the rounding and the gate along: an adapter reads the rows before one, and feeds the other."""

    name = "fuse_lora_matmul"
    needs_packing = True

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        return sum(map(self._fuse, self.matmuls(graph)))

    def _fuse(self, matmul: fx.Node) -> bool:
        adder, ours = next(iter(matmul.users), None), arguments_of(matmul)
        if adder is None or _our_op(adder) != "add_lora" or not _can_move(matmul, adder):
            return False
        adapters = arguments_of(adder)
        base, rows = adapters.pop("base"), adapters.pop("x")
        if base is not matmul or _has_norm(matmul) or any(map(ours.get, ("activation", "residual", "slots"))):
            return False
        if ours["x"] is not rows and not (_rounded_from(matmul) is rows and self.absorb_rounding(matmul)):
            return False
        self.take_over(matmul, adder, **adapters)
        gate = next(iter(matmul.users), None)
        two_parts = len(ours["weight"].meta["val"]) == 2 and "input_scales" not in ours
        if gate is not None and _our_op(gate) == "gated_activation" and two_parts and _can_move(matmul, gate):
            self.take_over(matmul, gate, activation=arguments_of(gate)["activation"])
        return True


class FuseActivationMatmul(MatmulPass):
    """An activation that has no gate."""

    name = "fuse_activation_matmul"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        return sum(map(self._fuse, self.matmuls(graph)))

    def _fuse(self, matmul: fx.Node) -> bool:
        ours = arguments_of(matmul)
        parts = count_parts(ours["weight"].meta["val"], ours["part_features"])
        if parts != 1 or any(map(ours.get, ("activation", "residual"))):
            return False
        activation = ""
        while (reader := next(iter(matmul.users), None)) and _can_move(matmul, reader):
            if (extended := _activation_up_to(reader, activation)) is None:
                break
            self.take_over(matmul, reader, activation=(activation := extended))
        return bool(activation)


def _activation_up_to(node: fx.Node, so_far: str) -> str | None:
    """The name of the activation that `node` completes, when it follows the one named `so_far`."""
    if so_far:
        squares = node.target is aten.pow.Tensor_Scalar and node.args[1] == 2
        return "relu2" if so_far == "relu" and squares else None
    gelu = "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    names: dict[Any, str] = {aten.silu.default: "silu", aten.relu.default: "relu", aten.gelu.default: gelu}
    return names.get(node.target)


def _other_term(term: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """If `term` is only added to a tensor of its own type: the op that adds them, and that tensor."""
    adder = next(iter(term.users), None)
    plain = adder is not None and adder.target is aten.add.Tensor and not adder.kwargs
    if adder is None or not (plain or _our_op(adder) == "add_rms_norm") or not _can_move(term, adder):
        return None
    others = [other for other in adder.args[:2] if other is not term and isinstance(other, fx.Node)]
    alike = len(others) == 1 and type_of(others[0].meta["val"]) == type_of(term.meta["val"])
    return (adder, others[0]) if alike else None


def _can_take_residual(node: fx.Node) -> bool:
    return _our_op(node) == "fused_linear" and "residual" not in arguments_of(node)


class FuseResidualMatmul(MatmulPass):
    name = "fuse_residual_matmul"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        matmuls = self.matmuls(graph)
        for matmul in matmuls:
            self._regroup(matmul)
        return sum(self._fuse(matmul, context) for matmul in matmuls)

    def _regroup(self, matmul: fx.Node) -> None:
        """Turns (a + b) + x, of two matmuls, into (a + x) + b, so that each has a sum to take."""
        if not _can_take_residual(matmul) or (first := _other_term(matmul)) is None:
            return
        inner, second = first
        if inner.target is not aten.add.Tensor or not _can_take_residual(second) or second < matmul:
            return
        if (last := _other_term(inner)) is not None:
            outer, residual = last
            outer.prepend(inner)
            inner.replace_input_with(second, residual)
            outer.replace_input_with(residual, second)
            is_add = outer.target is aten.add.Tensor
            for total in [outer] if is_add else [item for item in outer.users if item.args[1]]:
                hand_over(total, inner)
                hand_over(inner, total)

    def _fuse(self, matmul: fx.Node, context: PassContext) -> bool:
        if not _can_take_residual(matmul) or (found := _other_term(matmul)) is None:
            return False
        adder, residual = found
        adder.prepend(matmul)
        self.extend(matmul, residual=residual)
        if adder.target is aten.add.Tensor:
            adder.replace_all_uses_with(matmul)
        else:
            self._keep_the_norm(adder, matmul, context)
        hand_over(adder, matmul)
        matmul.graph.erase_node(adder)
        return True

    def _keep_the_norm(self, adder: fx.Node, total: fx.Node, context: PassContext) -> None:
        with adder.graph.inserting_before(adder):
            norm = adder.graph.call_function(context.ops.kernel("rms_norm"), (total, *adder.args[2:]))
        norm.meta = {**adder.meta, "val": adder.meta["val"][0]}
        for item in list(adder.users):
            item.replace_all_uses_with(heir := total if item.args[1] else norm)
            hand_over(item, heir)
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
    return _norm_behind(node) is not None or (first_result and _our_op(node.args[0]) == "add_rms_norm")


class FuseNormQuant(MatmulPass):
    """The norm, rounding to int8 and the matmul become one kernel."""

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


class FuseEmbedding(MatmulPass):
    """Once the matmuls have the first norm, the lookup may be all that Inductor would have to build."""

    name = "fuse_embedding"
    needs_packing = True

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        lookups = graph.find_nodes(op="call_function", target=aten.embedding.default)
        return sum(self._fuse(lookup, context) for lookup in lookups)

    def _fuse(self, lookup: fx.Node, context: PassContext) -> bool:
        table, ids = (node.meta["val"] for node in lookup.all_input_nodes)
        rows = next(iter(lookup.users), lookup)
        if rows.target is not aten._to_copy.default or not _can_move(lookup, rows):
            rows = lookup
        suits = table.dtype in (torch.float32, torch.float16, torch.bfloat16) and is_dense(table)
        types = ids.ndim, ids.dtype, rows.meta["val"].dtype
        # Inductor does the lookup for nothing in a kernel that it has to make anyway.
        if not (suits and types == (1, torch.int64, torch.float32) and all(map(_our_op, _readers(rows)))):
            return False
        with rows.graph.inserting_before(rows):
            kernel = rows.graph.call_function(context.ops.kernel("table_rows"), lookup.args[:2])
        kernel.meta = {**lookup.meta, "val": rows.meta["val"]}
        rows.replace_all_uses_with(kernel)
        for node in dict.fromkeys([rows, lookup]):
            hand_over(node, kernel)
            kernel.graph.erase_node(node)
        return True


class FuseLastLayerNorm(MatmulPass):
    """No matmul can take it, since the head is outside the graph, and Inductor would build it alone."""

    name = "fuse_last_layer_norm"
    needs_packing = True

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        rows = graph.output_node().all_input_nodes[0]
        if (found := _norm_behind(rows)) is None:
            return 0
        norm, given = found
        if not given.get("centered") or _our_op(given["x"]) != "fused_linear":
            return 0
        arguments = tuple(map(given.get, ("x", "norm", "norm_bias", "eps")))
        with graph.inserting_before(norm):
            kernel = graph.call_function(context.ops.kernel("layer_norm"), arguments)
        kernel.meta = {**norm.meta, "val": rows.meta["val"]}
        rows.replace_all_uses_with(kernel)
        for node in [*norm.users, norm]:
            hand_over(node, kernel)
            graph.erase_node(node)
        return 1


class DropUnsampledRows(MatmulPass):
    """After the last attention no row affects another, and most rows of a prompt are never read."""

    name = "drop_unsampled_rows"
    needs_packing = True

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
    if node.target is operator.getitem or _our_op(node) in _ROW_WISE or _is_layer_norm(node):
        return True
    if not isinstance(node.target, OpOverload) or writes(node):
        return False
    value = node.meta.get("val")
    sources = [source.meta["val"] for source in node.all_input_nodes if source.op != "placeholder"]
    same_rows = isinstance(value, Tensor) and all(
        isinstance(x, Tensor) and x.ndim == value.ndim == 2 and type_of(x.shape[0]) == type_of(value.shape[0])
        for x in sources
    )
    over_features = node.target is aten.mean.dim and node.args[1] in ([-1], [1])
    return bool(same_rows) and (torch.Tag.pointwise in node.target.tags or over_features)


class TuneKernels(MatmulPass):
    """The choice becomes an argument of each matmul, and so is stored and dumped with the code."""

    name = "tune_kernels"

    def rewrite(self, graph: fx.Graph, context: PassContext) -> int:
        if context.tune_matmuls is None:
            return 0
        tunings, matmuls = dict[Any, list[int]](), self.matmuls(graph)
        for matmul in matmuls:
            weight = arguments_of(matmul)["weight"].meta["val"]
            if (kind := type_of(weight)) not in tunings:
                tunings[kind] = list(context.tune_matmuls(weight))
            self.extend(matmul, tuning=tunings[kind])
        return len(matmuls)
