"""Finds a traced pattern in a graph."""

import copy
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from compilation.passes.noops import is_noop
from compilation.shapes import type_of
from compilation.torch_internals import OpOverload, schema

# How many nodes may lie between two parts of a pattern that share no value, such as the two halves of RoPE.
_REACH = 100


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def is_size(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("val"), torch.SymInt)


class Match:
    """Pairs a pattern's nodes with a graph's.

    Given `scalars`, the names of the pattern's numbers by their example values, it compares the ops alone and
    reads those numbers off the graph. Without, every argument must be equal.
    """

    def __init__(self, scalars: Mapping[Any, int] | None) -> None:
        self._scalars = scalars
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.numbers: dict[int, Any] = {}
        # No-ops between the matched nodes, which are looked through so that no pass depends on their removal.
        self.skipped: list[fx.Node] = []
        # After a failure: the innermost node of the pattern that did not pair, and the graph's in its place.
        self.difference: tuple[fx.Node, fx.Node] | None = None

    def copy(self) -> "Match":
        other = copy.copy(self)
        other.nodes, other.numbers, other.skipped = dict(self.nodes), dict(self.numbers), list(self.skipped)
        return other

    def pair(self, wanted: Any, found: Any) -> bool:
        if is_size(wanted) or is_size(found):
            values = [type_of(x.meta["val"] if isinstance(x, fx.Node) else x) for x in (wanted, found)]
            return self._scalars is not None or values[0] == values[1]
        if isinstance(wanted, fx.Node) or isinstance(found, fx.Node):
            both = isinstance(wanted, fx.Node) and isinstance(found, fx.Node)
            return both and self._pair_nodes(wanted, found)
        if isinstance(wanted, list | tuple):
            as_long = isinstance(found, list | tuple) and len(wanted) == len(found)
            return as_long and all(map(self.pair, wanted, found))
        if self._scalars is None:
            return wanted == found
        if wanted in self._scalars:
            self.numbers.setdefault(self._scalars[wanted], found)
        return isinstance(wanted, int | float | torch.device | torch.dtype) or wanted == found

    def _pair_nodes(self, wanted: fx.Node, found: fx.Node) -> bool:
        if wanted.op == "placeholder":
            return isinstance(found.meta.get("val"), Tensor) and self.nodes.setdefault(wanted, found) is found
        while is_noop(found):
            self.skipped.append(found)
            found = found.all_input_nodes[0]
        paired = self._pair_calls(wanted, found)
        if not paired and self.difference is None:
            self.difference = wanted, found
        return paired

    def _pair_calls(self, wanted: fx.Node, found: fx.Node) -> bool:
        if wanted in self.nodes:
            return self.nodes[wanted] is found
        if wanted.target != found.target or wanted.kwargs.keys() != found.kwargs.keys():
            return False
        if wanted.target is operator.getitem and wanted.args[1] != found.args[1]:
            return False
        self.nodes[wanted] = found
        keywords = all(self.pair(value, found.kwargs[key]) for key, value in wanted.kwargs.items())
        return keywords and self.pair(wanted.args, found.args)


def roots(pattern: fx.Graph) -> list[fx.Node]:
    """The nodes that nothing else in the pattern reads: its writes and its final results. Last first."""
    results = pattern.output_node().all_input_nodes
    return [
        node
        for node in reversed(pattern.nodes)
        if (writes(node) or node in results) and all(user.op == "output" for user in node.users)
    ]


def candidates(root: fx.Node, anchor: fx.Node, match: Match) -> Iterator[fx.Node]:
    """The unpaired calls of the root's op shortly before `anchor`, nearest first."""
    node = anchor
    for _ in range(_REACH):
        node = node.prev
        if node.op in ("placeholder", "root"):
            return
        if node.target == root.target and node not in match.nodes.values():
            yield node


def find_matches(
    pattern_roots: list[fx.Node], anchor: fx.Node, scalars: Mapping[Any, int]
) -> Iterator[Match]:
    """The matches whose last node is `anchor`, those that lie closest together first."""

    def extend(match: Match, remaining: list[fx.Node]) -> Iterator[Match]:
        if not remaining:
            yield match
            return
        for candidate in candidates(remaining[0], anchor, match):
            attempt = match.copy()
            if attempt.pair(remaining[0], candidate):
                yield from extend(attempt, remaining[1:])

    first = Match(scalars)
    if first.pair(pattern_roots[0], anchor):
        yield from extend(first, pattern_roots[1:])
