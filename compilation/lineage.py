"""Follows the work of each node through the passes, so that a dump can say which kernels do it in the end.

A node's `meta` lists the nodes, present or removed, whose work it does. Without a dump the lists are empty.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import fx

from compilation.descriptions import describe_call, op_family, op_label

_WORK = "work"
# Beside the ops that declare themselves views.
NO_WORK = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")


def hand_over(old: fx.Node, *heirs: fx.Node) -> None:
    """A pass calls this to say that `heirs` now do the work of `old`, or share it."""
    for heir in heirs:
        heir.meta[_WORK] = _work(heir) | _work(old)


def hand_over_match(
    matched: Collection[fx.Node], added: Collection[fx.Node], results: Mapping[fx.Node, fx.Node]
) -> None:
    """`results` has the new node for each old result. Work stays with the result that it was done for.

    Of an op with several results, the `getitem` of each holds its share. A later pass can then part them.
    """
    left = set(matched)
    for old, new in results.items():
        share = _reached([old], _inputs, set(matched) - set(results))
        is_item = new.target is operator.getitem
        heirs = {new} if is_item else _reached([new], _inputs, set(added) - set(results.values()))
        for node in share:
            hand_over(node, *heirs.intersection(added))
        left -= share
    # The rest was done for a write.
    writers = [node for node in added if not node.users and node not in results.values()]
    for node in left:
        hand_over(node, *(_reached(writers, _inputs, added) or added))


def needs_no_code(node: fx.Node) -> bool:
    """Whether it is a view, a size or an allocation."""
    if node.target is operator.getitem:
        return needs_no_code(node.all_input_nodes[0])
    is_view = getattr(node.target, "is_view", False) or op_family(op_label(node)) in NO_WORK
    return is_view or isinstance(node.meta.get("val"), torch.SymInt)


class Lineage:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._note()

    def after_pass(self) -> None:
        """A user's `GraphPass` hands nothing over, so the edges must tell where its removed nodes went."""
        calls = {node: describe_call(node) for node in self._graph.nodes}
        new = {node for node in calls if node not in self._calls}
        kept = frozenset().union(*(work for node, work in self._work.items() if node in calls))
        for node in new:  # it may have been given a copy of another's meta
            node.meta[_WORK] = _work(node) - kept
        held, gone = frozenset().union(*map(_work, calls)), self._calls.keys() - calls.keys()
        for old in gone & self._computing - held:
            for heir in self._heirs(old, gone, new, calls):
                heir.meta[_WORK] = _work(heir) | self._work[old]
        self._note()

    def doers(self) -> dict[fx.Node, list[fx.Node]]:
        """For each node that there has been, those that do its work now. A dropped one has none."""
        found = defaultdict[fx.Node, list[fx.Node]](list)
        for node in self._graph.nodes:
            for old in _work(node):
                found[old].append(node)
        return found

    def _heirs(
        self, old: fx.Node, gone: set[fx.Node], new: set[fx.Node], calls: Mapping[fx.Node, str]
    ) -> set[fx.Node]:
        onward = _reached([old], self._users.__getitem__, gone)
        readers = {user for node in onward for user in self._users[node]} - gone
        if not readers:  # It wrote, and so does what now reads the same values.
            sources = {source for node in onward for source in self._inputs[node]}
            return {node for node in new if not node.users and sources.intersection(node.all_input_nodes)}
        rewritten = {reader for reader in readers if calls[reader] != self._calls[reader]}
        return rewritten | _reached(readers, _inputs, new) & new

    def _note(self) -> None:
        nodes = list(self._graph.nodes)
        for node in nodes:
            if node.op == "call_function":
                node.meta[_WORK] = _work(node) | {node}
        self._work = {node: _work(node) for node in nodes}
        self._calls = {node: describe_call(node) for node in nodes}
        self._users = {node: list(node.users) for node in nodes}
        self._inputs = {node: node.all_input_nodes for node in nodes}
        self._computing = {node for node in nodes if node.op == "call_function" and not needs_no_code(node)}


def _work(node: fx.Node) -> frozenset[fx.Node]:
    return node.meta.get(_WORK, frozenset())


def _inputs(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes


def _reached(
    starts: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]], within: Collection[fx.Node]
) -> set[fx.Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        more = {node for node in neighbours(pending.pop()) if node in within} - found
        found |= more
        pending += more
    return found
