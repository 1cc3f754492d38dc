"""Proves that only attention and recurrences mix tokens, by rewriting a trace, op by op, as a row program.

A traced value has at most one token axis, whose size is outer * tokens * inner. Leaving the tokens out of it
gives the value's row. Each rule shows that its op computes every row of its result from the same row of its
inputs, and emits the op that does so. An op without a rule is refused.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilation.torch_internals import schema
from model_executor.models.importer import raised
from model_executor.models.importer.attention import attention_site
from model_executor.models.importer.origins import Node, Refusal, origin_of
from model_executor.models.importer.program import Program, Reads, reads, shape_of, size_of
from model_executor.models.importer.seams import CONV, IMAGES, POOL, ROUTE, SCAN
from model_executor.models.importer.sizes import (
    at_length,
    is_multiple_of_tokens,
    is_symbolic,
    row_shape,
    token_axes,
)
from model_executor.models.importer.tracing import Trace

aten = torch.ops.aten
_RULES = {
    "_view": "view _unsafe_view squeeze unsqueeze alias detach clone lift_fresh lift_fresh_copy",
    "_permute": "t transpose permute",
    "_filled": "empty zeros ones full new_empty new_zeros new_ones new_full empty_like zeros_like ones_like "
    "full_like fill zero",
    "_elementwise": "_to_copy masked_fill where floor_divide softplus gelu silu polar complex __and__ __or__",
    "_along": "sum mean var amax amin max min any all argmax linalg_vector_norm logsumexp _softmax "
    "_log_softmax cumsum topk sort cat slice select gather scatter scatter_add slice_scatter flip roll glu",
    "_lookup": "embedding index_select index",
    "_product": "mm bmm",
    "_on_last": "view_as_complex view_as_real constant_pad_nd",
    "_expand": "expand",
    "_repeat": "repeat",
    "_count": "arange",
}
_RULE_OF = {name: rule for rule, names in _RULES.items() for name in names.split()}
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_MIXES = "works along the tokens, and so mixes them"


class Row(NamedTuple):
    # It has the row's elements in their order, in any shape.
    node: Node
    outer: int = 1


def to_rows(trace: Trace) -> Program:
    return _Proof(trace).program


def _traced(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _named_arguments(node: Node) -> dict[str, Any]:
    arguments = schema(node.target).arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    given = (
        defaults | dict(zip((each.name for each in arguments), node.args, strict=False)) | dict(node.kwargs)
    )
    return {each.name: given[each.name] for each in arguments if each.name not in _PLACEMENT}


class _Proof:
    def __init__(self, trace: Trace) -> None:
        self.program = program = Program()
        self._rows: dict[Node, Row] = {}
        token_ids, *inputs = trace.module.graph.find_nodes(op="placeholder")
        self._rows[token_ids] = Row(program.token_ids)
        for node, (name, tensor) in zip(inputs, trace.tensors.items(), strict=True):
            if node.users:
                self._rows[node] = Row(
                    program.weight(name, tensor) if tensor.is_meta else program.constant(tensor)
                )
        for node in trace.module.graph.nodes:
            program.origin = origin_of(node)
            if node.op == "get_attr":
                if (tensor := getattr(trace.module, node.target)).is_meta:
                    raise Refusal(
                        "is a tensor that is neither a parameter nor a buffer", next(iter(node.users))
                    )
                self._rows[node] = Row(program.constant(tensor))
            elif node.op == "output":
                (logits,) = node.all_input_nodes
                program.graph.output(self._shaped(logits, row_shape(_traced(logits))[1:]))
            elif node.op == "call_function" and isinstance(_traced(node), Tensor | list | tuple):
                self._rows[node] = self._rewrite(node)
        program.prune()

    def _rewrite(self, node: Node) -> Row:
        if node.target is operator.getitem:
            source, index = node.args
            return self._rows[source]._replace(
                node=self.program.emit(operator.getitem, self._rows[source].node, index)
            )
        value = _traced(node)
        results = [value] if isinstance(value, Tensor) else list(value)
        inputs = [each for each in node.all_input_nodes if token_axes(_traced(each))]
        for result in results:
            axes = token_axes(result)
            if len(axes) > 1:
                raise Refusal("relates every token to every other, outside attention", node)
            if axes and not is_multiple_of_tokens(result.shape[axes[0]]):
                raise Refusal("shifts or cuts the tokens", node)
        if node.target is attention_site:
            return self._attention(node)
        if node.target is POOL:
            self._require_plain_rows(node)
            return Row(self.program.emit(raised.pooled, self._shaped(node.args[0], row_shape(value)[1:])))
        if node.target is IMAGES:
            self._require_plain_rows(node)
            x = self._shaped(node.args[0], row_shape(value)[2:])
            return Row(self.program.emit(raised.image_rows, x, node.args[1]))
        if node.target is ROUTE:
            return self._route(node)
        if node.target in (CONV, SCAN):
            return self._recurrence(node)
        if schema(node.target).is_mutable:
            raise Refusal("changes the model's own tensors", node)
        rule = _RULE_OF.get(_name(node), "_elementwise" if torch.Tag.pointwise in node.target.tags else None)
        if node.target in (aten.max.other, aten.min.other):
            rule = "_elementwise"
        counts = [each for each in node.all_input_nodes if is_symbolic(_traced(each))]
        takes_sizes = rule in ("_view", "_expand", "_filled", "_count") or _name(node) in (
            "slice",
            "slice_scatter",
        )
        if counts and not takes_sizes:
            raise Refusal("computes with the number of tokens", node)
        if rule == "_filled":
            return self._filled(node)
        if not token_axes(results[0]):
            if inputs or counts:
                raise Refusal(_MIXES if inputs else "computes with the number of tokens", node)
            return self._static(node, rule)
        if rule is None:
            raise Refusal("is an op that the importer has no rule for", node)
        if len({self._rows[each].outer for each in inputs}) > 1:
            raise Refusal("pairs the rows of different tokens", node)
        return getattr(self, rule)(node)

    def _shaped(self, node: Node, shape: Sequence[int] | None = None) -> Node:
        return self.program.reshape(
            self._rows[node].node, row_shape(_traced(node)) if shape is None else shape
        )

    def _like(self, node: Node, result: Node) -> Row:
        """A result that has the tokens laid out as the inputs of `node` do."""
        outers = (self._rows[each].outer for each in node.all_input_nodes if token_axes(_traced(each)))
        return Row(result, next(outers, 1))

    def _emit(self, node: Node, arguments: dict[str, Any]) -> Node:
        keywords = {each.name for each in schema(node.target).arguments if each.kwarg_only}
        args = [value for name, value in arguments.items() if name not in keywords]
        return self.program.emit(
            node.target, *args, **{name: arguments[name] for name in keywords & arguments.keys()}
        )

    def _convert(self, value: Any, shape_for: Any = lambda _: None) -> Any:
        def convert(source: Node) -> Any:
            traced = _traced(source)
            return (
                self._shaped(source, shape_for(traced))
                if isinstance(traced, Tensor)
                else at_length(traced, 1)
            )

        return fx.map_arg(value, convert)

    def _is_idle_cast(self, node: Node) -> bool:
        return _name(node) == "_to_copy" and _traced(node).dtype == _traced(node.args[0]).dtype

    def _static(self, node: Node, rule: str | None) -> Row:
        if rule == "_view" or self._is_idle_cast(node):
            return self._rows[node.args[0]]
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            raise Refusal("is random", node)
        return Row(self._emit(node, self._convert(_named_arguments(node))))

    def _filled(self, node: Node) -> Row:
        given, value = _named_arguments(node), _traced(node)
        fill = given.get("fill_value", given.get("value", "ones" in _name(node)))
        if isinstance(fill, fx.Node):
            if is_symbolic(_traced(fill)) or token_axes(_traced(fill)):
                raise Refusal("computes with the number of tokens", node)
            filled = self.program.emit(aten.expand.default, self._convert(fill), row_shape(value))
            filled = self.program.emit(aten._to_copy.default, filled, dtype=value.dtype)
        else:
            filled = self.program.constant(torch.full(row_shape(value), fill, dtype=value.dtype))
        return Row(self.program.spread(filled) if token_axes(value) else filled)

    def _count(self, node: Node) -> Row:
        """The trace is of a whole sequence, so to count its tokens is to give their positions."""
        given, value = _named_arguments(node), _traced(node)
        start, positions = self._convert(given.get("start", 0)), self.program.positions
        if row_shape(value) != (1,) or given.get("step", 1) != 1 or is_symbolic(_traced(given.get("start"))):
            raise Refusal("computes with the number of tokens", node)
        if value.dtype != torch.int64:
            positions = self.program.emit(aten._to_copy.default, positions, dtype=value.dtype)
        return Row(self.program.emit(aten.add.Tensor, positions, start) if start else positions)

    def _view(self, node: Node) -> Row:
        old, new, row = _traced(node.args[0]), _traced(node), self._rows[node.args[0]]
        (old_axis,), (new_axis,) = token_axes(old), token_axes(new)
        before = math.prod(row_shape(old)[:old_axis]) * row.outer
        outer, rest = divmod(before, math.prod(row_shape(new)[:new_axis]))
        if rest or row_shape(new)[new_axis] % outer or old.dtype != new.dtype:
            raise Refusal("moves features from one token to another", node)
        return Row(row.node, outer)

    def _permute(self, node: Node) -> Row:
        shape = row_shape(_traced(node.args[0]))
        order = (
            [dim % len(shape) for dim in node.args[1]]
            if _name(node) == "permute"
            else list(range(len(shape)))
        )
        if _name(node) != "permute":
            first, second = node.args[1:] or (0, -1)
            order[first], order[second] = order[second], order[first]
        moved = [dim for dim in order if shape[dim] != 1]
        if moved == sorted(moved):
            return self._rows[node.args[0]]
        source = self._shaped(node.args[0], [size for size in shape if size != 1])
        return self._like(
            node,
            self.program.emit(
                aten.permute.default, source, [0, *(1 + sorted(moved).index(dim) for dim in moved)]
            ),
        )

    def _broadcast(self, node: Node) -> Any:
        """Shapes an operand for the result of `node`, without the sizes of 1 that all of them have."""
        result = _traced(node)
        shape, (axis,) = row_shape(result), token_axes(result)

        def shape_for(operand: Tensor) -> list[int]:
            padded = [1] * (len(shape) - operand.ndim) + list(row_shape(operand))
            if not token_axes(operand) and padded[axis] != 1:
                raise Refusal("fits only one number of tokens", node)
            kept = [size for size, full in zip(padded, shape, strict=True) if full != 1]
            while kept[:1] == [1] and not token_axes(operand):
                del kept[0]
            return kept

        return shape_for

    def _elementwise(self, node: Node) -> Row:
        if self._is_idle_cast(node):
            return self._rows[node.args[0]]
        result = self._emit(node, self._convert(_named_arguments(node), self._broadcast(node)))
        if result.meta["val"].dtype != _traced(node).dtype:  # a lone number is promoted by other rules
            result = self.program.emit(aten._to_copy.default, result, dtype=_traced(node).dtype)
        return self._like(node, result)

    def _expand(self, node: Node) -> Row:
        source, shape = node.args[0], [size for size in row_shape(_traced(node)) if size != 1]
        if token_axes(_traced(source)) and math.prod(shape) == size_of(self._rows[source].node):
            return self._rows[source]
        narrow = self._convert(source, self._broadcast(node))
        if token_axes(_traced(source)):
            return self._like(node, self.program.emit(aten.expand.default, narrow, [-1, *shape]))
        return Row(self.program.spread(self.program.emit(aten.expand.default, narrow, shape)))

    def _repeat(self, node: Node) -> Row:
        (source, counts), (axis,) = node.args, token_axes(_traced(node))
        shape = row_shape(_traced(source))
        padded = self._shaped(source, [1] * (len(counts) - len(shape)) + list(shape))
        return Row(
            self.program.emit(aten.repeat.default, padded, [1, *counts]),
            self._rows[source].outer * counts[axis],
        )

    def _on_last(self, node: Node) -> Row:
        source = _traced(node.args[0])
        if _name(node) == "constant_pad_nd" and any(
            node.args[1][2 * (source.ndim - 1 - token_axes(source)[0]) :][:2]
        ):
            raise Refusal("shifts the tokens", node)
        dense = self.program.emit(
            aten.clone.default, self._shaped(node.args[0]), memory_format=torch.contiguous_format
        )
        return self._like(node, self.program.emit(node.target, dense, *node.args[1:]))

    def _along(self, node: Node) -> Row:
        given, name = _named_arguments(node), _name(node)
        if name == "cat":
            given["tensors"] = [part for part in given["tensors"] if 0 not in row_shape(_traced(part))]
            if len(given["tensors"]) == 1 and _traced(given["tensors"][0]).dtype == _traced(node).dtype:
                return self._rows[given["tensors"][0]]
        operands: list[Node] = []
        fx.map_arg(given, lambda each: operands.append(each) if isinstance(_traced(each), Tensor) else None)
        first, key = _traced(operands[0]), "dims" if "dims" in given else "dim"
        listed = isinstance(given.get(key), list | tuple)
        dims = [dim % first.ndim for dim in (given[key] if listed else [given.get(key)]) if dim is not None]
        if name in ("slice", "slice_scatter") and self._is_whole(node, given):
            return self._rows[operands[-1]]
        if not token_axes(first):
            return self._from_table(node, given, dims)
        if not dims or token_axes(first)[0] in dims:
            return self._running_total(node, operands[0])
        if any(is_symbolic(_traced(each)) for each in node.all_input_nodes):
            raise Refusal("computes with the number of tokens", node)
        if name == "select" and first.shape[dims[0]] == 1:
            return self._rows[operands[0]]
        if any(token_axes(_traced(each)) != token_axes(first) for each in operands):
            raise Refusal("pairs the rows of different tokens", node)
        shapes = [row_shape(_traced(each)) for each in operands]
        kept = [dim for dim in range(first.ndim) if dim in dims or any(shape[dim] != 1 for shape in shapes)]
        given = self._convert(given, lambda operand: [row_shape(operand)[dim] for dim in kept])
        moved = [1 + kept.index(dim) for dim in dims]
        if (
            name == "topk"
            and given["largest"]
            and moved == [len(kept)]
            and _traced(node)[0].dtype == torch.float32
        ):
            return self._like(node, self.program.emit(raised.top_k, given["self"], given["k"]))
        return self._like(node, self._emit(node, {**given, key: moved if listed else moved[0]}))

    def _is_whole(self, node: Node, given: dict[str, Any]) -> bool:
        part = _traced(given.get("src", node))
        return bool(token_axes(part)) and str(part.shape) == str(_traced(given["self"]).shape)

    def _running_total(self, node: Node, source: Node) -> Row:
        """Older models count positions by summing ones."""
        row, value = self._rows[source].node, _traced(node)
        alike = not reads(row) & (Reads.TOKENS | Reads.POSITIONS)
        if _name(node) != "cumsum" or not alike or row_shape(value)[token_axes(value)[0]] != 1:
            raise Refusal(_MIXES, node)
        emit = self.program.emit
        counts = self.program.reshape(emit(aten.add.Tensor, self.program.positions, 1), [1])
        total = emit(aten.mul.Tensor, self._shaped(source, [size_of(row)]), counts)
        return Row(emit(aten._to_copy.default, total, dtype=value.dtype))

    def _from_table(self, node: Node, given: dict[str, Any], dims: list[int]) -> Row:
        """`table[start : start + tokens]`, or a gather from a table by each token's own index."""
        value, table = _traced(node), self._shaped(given["self"])
        if dims == token_axes(value) and _name(node) == "gather":
            index = self._shaped(given["index"])
            return self._like(
                node, self.program.emit(aten.gather.default, self.program.spread(table), dims[0] + 1, index)
            )
        start = given.get("start") or 0
        plain = _name(node) == "slice" and isinstance(start, int) and start >= 0 and given["step"] == 1
        if dims != token_axes(value) or not plain or row_shape(value)[dims[0]] != 1:
            raise Refusal("computes with the number of tokens", node)
        return Row(
            self._rows_of(table, dims[0], self.program.emit(aten.add.Tensor, self.program.positions, start))
        )

    def _rows_of(self, table: Node, dim: int, index: Node) -> Node:
        emit, shape = self.program.emit, shape_of(table)
        before, after = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        if before == 1:
            return emit(raised.embedding, index, self.program.reshape(table, [shape[dim], after]))
        found = emit(
            aten.index.Tensor,
            self.program.reshape(table, [before, shape[dim], after]),
            [None, self.program.reshape(index, [size_of(index)])],
        )
        return emit(aten.permute.default, found, [1, 0, 2, 3])

    def _lookup(self, node: Node) -> Row:
        source, index, dim = node.args[0], node.args[1], 0
        if _name(node) == "index_select":
            _, dim, index = node.args
        elif _name(node) == "index":
            (dim, index), *others = [(dim, each) for dim, each in enumerate(index) if each is not None]
            if others or _traced(index).dtype == torch.bool:
                raise Refusal("takes several indices, or a mask", node)
        dim %= _traced(source).ndim
        if not token_axes(_traced(source)):
            flat = self._shaped(index, [size for size in row_shape(_traced(index)) if size != 1])
            return self._like(node, self._rows_of(self._shaped(source), dim, flat))
        if token_axes(_traced(index)) or dim in token_axes(_traced(source)):
            raise Refusal("picks among the tokens", node)
        indices = [*[None] * (dim + 1), self._shaped(index)]
        return self._like(node, self.program.emit(aten.index.Tensor, self._shaped(source), indices))

    def _product(self, node: Node) -> Row:
        left = _traced(node.args[0])
        if is_symbolic(left.shape[-1]):
            raise Refusal(_MIXES, node)
        operands = [self._shaped(each) for each in node.args]
        return self._like(
            node,
            self.program.emit(aten.mul.Tensor if left.shape[-1] == 1 else aten.matmul.default, *operands),
        )

    def _require_plain_rows(self, node: Node) -> None:
        for source in node.all_input_nodes:
            axes = token_axes(_traced(source))
            if axes and (self._rows[source].outer != 1 or row_shape(_traced(source))[axes[0]] != 1):
                raise Refusal("is given something else than one row for each token", node)

    def _route(self, node: Node) -> Row:
        self._require_plain_rows(node)
        x, ids, stack, transposed = node.args
        rows = [self._shaped(each, row_shape(_traced(each))[1:]) for each in (x, ids)]
        return Row(self.program.emit(raised.routed_linear, *rows, self._shaped(stack), transposed))

    def _recurrence(self, node: Node) -> Row:
        """Its operands are [1, tokens, ...], but for the weights."""
        self._require_plain_rows(node)
        arguments = _named_arguments(node)
        for name, source in arguments.items():
            if isinstance(traced := _traced(source), Tensor):
                is_weight, shape = name in ("weight", "bias", "rates"), row_shape(traced)
                if token_axes(traced) != ([] if is_weight else [1]) or not (is_weight or shape[0] == 1):
                    raise Refusal(f"has a {name} that does not go with one sequence of tokens", node)
                arguments[name] = self._shaped(source, shape if is_weight else shape[2:])
        return Row(
            self.program.emit(raised.conv if node.target is CONV else raised.scan, *arguments.values())
        )

    def _attention(self, node: Node) -> Row:
        self._require_plain_rows(node)
        *parts, sinks, scoring = node.args
        if not all(token_axes(_traced(part)) for part in parts) or token_axes(_traced(sinks)):
            raise Refusal("attends to something else than the tokens", node)
        heads = []
        for part in parts:
            count = math.prod(row_shape(_traced(part))[:-2])
            heads.append(self._shaped(part, [count, size_of(self._rows[part].node) // count]))
        by_head = sinks and self._shaped(sinks, None if scoring.two_sided else [scoring.heads])
        return Row(self.program.emit(raised.attention, *heads, by_head, scoring))
