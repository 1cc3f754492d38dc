"""Passes that are written as two small PyTorch functions: what to look for, and what to put there."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compilation import torch_internals
from compilation.descriptions import describe_call, describe_value, op_label
from compilation.lineage import hand_over_match
from compilation.passes.base import GraphPass, PassContext
from compilation.passes.matching import Match, find_matches, is_size, roots, writes
from compilation.passes.noops import remove_noops
from compilation.shapes import type_of


@dataclass(frozen=True)
class Pattern:
    """Both functions take `examples` and return the same: a tensor, or a tuple of them.

    A tensor among the examples stands for any tensor, and a number for any number; give each number a value
    that occurs nowhere else in `search`. Anything else is passed as it is. Each place found is traced again
    with its own shapes and numbers, and is rewritten only if it then agrees exactly.
    """

    search: Callable[..., Any]
    replace: Callable[..., Any]
    examples: Sequence[Any]
    # Given the arguments of a place, as fake tensors and numbers: whether `replace` can take them.
    when: Callable[..., bool] | None = None
    # A quick look at the whole graph, which spares the tracing of a pattern that cannot be in it.
    may_occur: Callable[[fx.Graph], bool] = lambda _: True
    # Given the last node of a place: why what follows it rules the place out, if it does.
    objection: Callable[[fx.Node], str | None] = lambda _: None


class PatternPass(GraphPass):
    def patterns(self, context: PassContext) -> Iterable[Pattern]:
        raise NotImplementedError

    def apply(self, module: fx.GraphModule, context: PassContext) -> int:
        patterns = (pattern for pattern in self.patterns(context) if pattern.may_occur(module.graph))
        return sum(Rewriter(pattern, context).apply(module.graph) for pattern in patterns)


class Refusal(NamedTuple):
    """Why a place that has the pattern's ops is left as it is."""

    reason: str
    node: fx.Node


class _Rewrite(NamedTuple):
    replacement: fx.Graph
    inputs: list[fx.Node]
    matched: set[fx.Node]
    results: list[fx.Node]


class Rewriter:
    def __init__(self, pattern: Pattern, context: PassContext) -> None:
        self._pattern = pattern
        examples = pattern.examples
        if not any(isinstance(value, Tensor) for value in examples):
            raise ValueError("a pattern needs a tensor among its examples; see PassContext.example")
        self.scalars = {value: index for index, value in enumerate(examples) if type(value) in (int, float)}
        with torch_internals.new_fake_mode():
            fakes = [
                torch.empty(value.shape, dtype=value.dtype, device=context.device)
                if isinstance(value, Tensor)
                else value
                for value in examples
            ]
        self.outline = _traced(pattern.search, fakes)
        self.roots = roots(self.outline)
        if not self.roots or self.roots[0].op == "placeholder":
            raise ValueError("its search function computes nothing")
        # Layers repeat, so most places need no trace of their own.
        self._traces: dict[Any, tuple[fx.Graph, fx.Graph] | str] = {}

    def apply(self, graph: fx.Graph) -> int:
        count = 0
        for anchor in graph.find_nodes(op="call_function", target=self.roots[0].target):
            for outline in find_matches(self.roots, anchor, self.scalars):
                if isinstance(rewrite := self.plan(anchor, outline), _Rewrite):
                    _carry_out(rewrite, anchor)
                    count += 1
                    break
        return count

    def plan(self, anchor: fx.Node, outline: Match) -> _Rewrite | Refusal:
        if reason := self._pattern.objection(anchor):
            return Refusal(reason, anchor)
        inputs = [outline.nodes[node] for node in self.outline.find_nodes(op="placeholder")]
        tensors = (node.meta["val"] for node in inputs)
        arguments = [
            next(tensors) if isinstance(example, Tensor) else outline.numbers.get(index, example)
            for index, example in enumerate(self._pattern.examples)
        ]
        signature = type_of(arguments)
        if signature not in self._traces:
            self._traces[signature] = self._trace_both(arguments)
        if isinstance(traces := self._traces[signature], str):
            return Refusal(traces, anchor)
        search, replacement = traces
        exact = Match(None)
        places = [outline.nodes[root] for root in self.roots]
        if not exact.pair([*search.find_nodes(op="placeholder"), *roots(search)], [*inputs, *places]):
            return mismatch(exact, anchor)
        matched = {found for wanted, found in exact.nodes.items() if wanted.op != "placeholder"}
        matched.update(exact.skipped)
        rewrite = _Rewrite(replacement, inputs, matched, [exact.nodes[node] for node in _results(search)])
        return _obstacle(rewrite, anchor) or rewrite

    def _trace_both(self, arguments: Sequence[Any]) -> tuple[fx.Graph, fx.Graph] | str:
        """Or else the reason why the pattern does not apply to such arguments."""
        if self._pattern.when is not None and not self._pattern.when(*arguments):
            return f"`when` refused the arguments {describe_value(arguments)}"
        try:
            search = _traced(self._pattern.search, arguments)
        except (RuntimeError, IndexError) as error:  # the same ops, on shapes that the pattern cannot take
            return f"`search` fails on the arguments {describe_value(arguments)}: {error}"
        replacement = _traced(self._pattern.replace, arguments)
        before, after = ([node.meta["val"] for node in _results(graph)] for graph in (search, replacement))
        if type_of([(x.dtype, x.shape) for x in before]) != type_of([(x.dtype, x.shape) for x in after]):
            raise ValueError(
                f"its replacement returns {describe_value(after)} in place of {describe_value(before)}"
            )
        if type_of(before) != type_of(after):
            return "the replacement's result has other strides, and later views rely on them"
        return search, replacement


def mismatch(match: Match, anchor: fx.Node) -> Refusal:
    """Words the failure of `match`."""
    if match.difference is None:
        return Refusal("on these shapes, `search` traces to other ops", anchor)
    wanted, found = map(describe_call, match.difference)
    if wanted == found:
        return Refusal(f"{found} reads another value than it does in the pattern", match.difference[1])
    return Refusal(f"the graph has {found} where the pattern has {wanted}", match.difference[1])


def _carry_out(rewrite: _Rewrite, anchor: fx.Node) -> None:
    graph, (replacement, inputs, matched, results) = anchor.graph, rewrite
    with graph.inserting_before(anchor.next):
        copies = dict(zip(replacement.find_nodes(op="placeholder"), inputs, strict=True))
        graph.graph_copy(replacement, copies)
    added = set(copies.values()) - set(inputs)
    for node in added:
        node.meta["stack_trace"] = anchor.meta.get("stack_trace")
    heirs = {old: copies[new] for old, new in zip(results, _results(replacement), strict=True)}
    for old, new in heirs.items():
        old.replace_all_uses_with(new, lambda user: user not in matched)
    hand_over_match(matched, added, heirs)
    for node in sorted(matched, reverse=True):
        graph.erase_node(node)


def _traced(function: Callable[..., Any], arguments: Sequence[Any]) -> fx.Graph:
    """Only the tensors become inputs."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]

    def of_tensors(*inputs: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(inputs)
        result = function(*(next(remaining) if isinstance(x, Tensor) else x for x in arguments))
        return (result,) if isinstance(result, Tensor) else tuple(result or ())

    # New objects, since the tracer would make one input of a tensor that is passed twice.
    graph = torch_internals.to_aten(of_tensors, [x.detach() for x in tensors], tensors[0].fake_mode).graph  # type: ignore[attr-defined]
    if graph.find_nodes(op="get_attr"):
        raise ValueError("a pattern cannot create a tensor from Python values; take it as an argument")
    remove_noops(graph)
    return graph


def _results(graph: fx.Graph) -> Sequence[fx.Node]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def _obstacle(rewrite: _Rewrite, last: fx.Node) -> Refusal | None:
    """The replacement does all its work at the place of the last matched node."""
    matched = rewrite.matched
    if matched.intersection(rewrite.inputs):
        return Refusal("an input of the pattern is computed inside it", last)
    for node in sorted(matched):
        for user in node.users:
            if user not in matched and (node not in rewrite.results or user < last):
                returned = node in rewrite.results
                why = "before the pattern ends" if returned else "but `search` does not return it"
                return Refusal(f"the value of {op_label(node)} is read by {op_label(user)}, {why}", user)
    moves_a_write = any(writes(node) for node in matched - {last})
    node = min(matched)
    while node is not last:
        if node not in matched and (writes(node) or (moves_a_write and not is_size(node))):
            return Refusal(f"{op_label(node)} runs in between, and no op may move across a write", node)
        node = node.next
    return None
