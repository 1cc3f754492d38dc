"""A row program: every value either has a row for each token, as its first dimension, or is static.

Only attention, `conv` and `scan` take that dimension as more than a batch, so a program can run the tokens of
many sequences together, in any order and with any padding.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from model_executor.models.importer import raised
from model_executor.models.importer.origins import Node, Origin, origin_of

aten = torch.ops.aten
RESHAPE, SLICE = aten.reshape.default, aten.slice.Tensor


class Reads(enum.Flag):
    """What a value depends on."""

    CONSTANTS = 0
    WEIGHTS = enum.auto()
    # The number of tokens.
    ROWS = enum.auto()
    POSITIONS = enum.auto()
    TOKENS = enum.auto()


def reads(node: Node) -> Reads:
    return node.meta["reads"]


def has_rows(node: Node) -> bool:
    return Reads.ROWS in reads(node)


def shape_of(node: Node) -> tuple[int, ...]:
    """Of one row, if it has rows."""
    return tuple(node.meta["val"].shape[has_rows(node) :])


def size_of(node: Node) -> int:
    return math.prod(shape_of(node))


def bare(node: Any) -> Any:
    """The value before any reshaping."""
    while isinstance(node, fx.Node) and node.target is RESHAPE:
        node = node.args[0]
    return node


def readers(node: Node) -> list[Node]:
    """Looks through reshaping."""
    return [each for user in node.users for each in (readers(user) if user.target is RESHAPE else [user])]


def ancestors(ends: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """In program order, with the ends, and with the nodes at which the search stops."""
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if stops(node) else node.all_input_nodes
    return sorted(found)


def evaluate(end: Node, known: Mapping[Node, Any], weights: Mapping[str, Tensor] | None = None) -> Any:
    values = dict(known)
    for node in ancestors([end], known.__contains__):
        if "constant" in node.meta:
            values[node] = node.meta["constant"]
        elif node not in values:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = (
                (weights or {})[args[0]] if node.target is raised.weight else node.target(*args, **kwargs)
            )
    return values[end]


class Program:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        # New nodes get this.
        self.origin = Origin()
        self.token_ids = self._input("token_ids", Reads.TOKENS)
        self.positions = self._input("positions", Reads.POSITIONS)

    @property
    def result(self) -> Node:
        return self.graph.output_node().all_input_nodes[0]

    def calls(self, target: Any) -> list[Node]:
        return [node for node in self.graph.nodes if node.target is target]

    def weight(self, name: str, like: Tensor) -> Node:
        return self._note(self.graph.call_function(raised.weight, (name,)), like, Reads.WEIGHTS)

    def constant(self, value: Tensor) -> Node:
        node = self._note(self.graph.call_function(raised.constant), value.to("meta"), Reads.CONSTANTS)
        node.meta["constant"] = value
        return node

    def emit(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """An op on constants alone is done at once."""
        sources: list[Node] = []
        fx.map_arg((args, kwargs), sources.append)
        depends = Reads.CONSTANTS
        for source in sources:
            depends |= reads(source)
        key = "val" if depends else "constant"
        given, named = fx.map_arg((args, kwargs), lambda source: source.meta[key])
        value = target(*given, **named)
        if not depends and isinstance(value, Tensor):
            return self.constant(value)
        node = self._note(self.graph.call_function(target, args, kwargs), value, depends)
        if not depends:
            node.meta["constant"] = value
        return node

    def spread(self, static: Node) -> Node:
        node = self.emit(raised.spread, static, self.positions)
        node.meta["reads"] = reads(static) | Reads.ROWS
        return node

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        if shape_of(node := bare(node)) == tuple(shape):
            return node
        return self.emit(RESHAPE, node, [*[-1] * has_rows(node), *shape])

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        self.origin = origin_of(node)
        with self.graph.inserting_before(node):
            yield

    def replace(self, old: Node, new: Node) -> None:
        """`new` has the same elements in the same order, but may have another shape."""
        for user in [user for user in old.users if user.target is RESHAPE]:
            self.replace(user, new)
        with self.before(old):
            old.replace_all_uses_with(self.reshape(new, shape_of(old)))

    def prune(self, keep: Collection[Node] = ()) -> None:
        self.graph.eliminate_dead_code(lambda node: node.op != "call_function" or node in keep)

    def _input(self, name: str, depends: Reads) -> Node:
        example = torch.empty(2, dtype=torch.int64, device="meta")
        return self._note(self.graph.placeholder(name), example, depends | Reads.ROWS)

    def _note(self, node: Node, value: Any, depends: Reads) -> Node:
        node.meta.update(val=value, reads=depends, origin=self.origin)
        return node
