"""Passes that are written as two small PyTorch functions: what to look for, and what to put there."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compilation import torch_internals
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


class PatternPass(GraphPass):
    def patterns(self, context: PassContext) -> Iterable[Pattern]:
        raise NotImplementedError

    def apply(self, module: fx.GraphModule, context: PassContext) -> int:
        return sum(_Rewriter(pattern, context).apply(module.graph) for pattern in self.patterns(context))


class _Rewriter:
    def __init__(self, pattern: Pattern, context: PassContext) -> None:
        self._pattern = pattern
        examples = pattern.examples
        self._scalars = {value: index for index, value in enumerate(examples) if type(value) in (int, float)}
        with torch_internals.new_fake_mode():
            fakes = [
                torch.empty(value.shape, dtype=value.dtype, device=context.device)
                if isinstance(value, Tensor)
                else value
                for value in examples
            ]
        self._outline = _traced(pattern.search, fakes)
        # Layers repeat, so most places need no trace of their own.
        self._traces: dict[Any, tuple[fx.Graph, fx.Graph] | None] = {}

    def apply(self, graph: fx.Graph) -> int:
        outline_roots = roots(self._outline)
        anchors = graph.find_nodes(op="call_function", target=outline_roots[0].target)
        return sum(
            any(
                self._rewrite(graph, anchor, match)
                for match in find_matches(outline_roots, anchor, self._scalars)
            )
            for anchor in anchors
        )

    def _rewrite(self, graph: fx.Graph, anchor: fx.Node, outline: Match) -> bool:
        inputs = [outline.nodes[node] for node in self._outline.find_nodes(op="placeholder")]
        tensors = (node.meta["val"] for node in inputs)
        arguments = [
            next(tensors) if isinstance(example, Tensor) else outline.numbers.get(index, example)
            for index, example in enumerate(self._pattern.examples)
        ]
        signature = type_of(arguments)
        if signature not in self._traces:
            self._traces[signature] = self._trace_both(arguments)
        if (traces := self._traces[signature]) is None:
            return False
        search, replacement = traces
        exact = Match(None)
        places = [outline.nodes[root] for root in roots(self._outline)]
        if not exact.pair([*search.find_nodes(op="placeholder"), *roots(search)], [*inputs, *places]):
            return False
        matched = {found for wanted, found in exact.nodes.items() if wanted.op != "placeholder"} | set(
            exact.skipped
        )
        results = [exact.nodes[node] for node in _results(search)]
        if not _can_replace(matched, results, inputs, anchor):
            return False

        with graph.inserting_before(anchor.next):
            copies = dict(zip(replacement.find_nodes(op="placeholder"), inputs, strict=True))
            graph.graph_copy(replacement, copies)
        for node in set(copies.values()) - set(inputs):
            node.meta["stack_trace"] = anchor.meta.get("stack_trace")
        for old, new in zip(results, _results(replacement), strict=True):
            old.replace_all_uses_with(copies[new], lambda user: user not in matched)
        for node in sorted(matched, reverse=True):
            graph.erase_node(node)
        return True

    def _trace_both(self, arguments: Sequence[Any]) -> tuple[fx.Graph, fx.Graph] | None:
        if self._pattern.when is not None and not self._pattern.when(*arguments):
            return None
        try:
            search = _traced(self._pattern.search, arguments)
        except (RuntimeError, IndexError):  # the same ops, on shapes that the pattern cannot take
            return None
        replacement = _traced(self._pattern.replace, arguments)
        before, after = ([node.meta["val"] for node in _results(graph)] for graph in (search, replacement))
        if type_of([(x.dtype, x.shape) for x in before]) != type_of([(x.dtype, x.shape) for x in after]):
            raise ValueError(f"its replacement returns {after} in place of {before}")
        # Later views rely on the strides.
        return (search, replacement) if type_of(before) == type_of(after) else None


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


def _can_replace(
    matched: set[fx.Node], results: Sequence[fx.Node], inputs: Sequence[fx.Node], last: fx.Node
) -> bool:
    """The replacement does all its work at the place of the last matched node."""
    if matched.intersection(inputs):
        return False
    for node in matched:
        for user in node.users.keys() - matched:
            if node not in results or user < last:
                return False
    moves_a_write = any(writes(node) for node in matched - {last})
    node = min(matched)
    while node is not last:
        if node not in matched and (writes(node) or (moves_a_write and not is_size(node))):
            return False
        node = node.next
    return True
