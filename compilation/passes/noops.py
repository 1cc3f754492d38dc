"""Removes reshapes and slices that change nothing."""

import torch
from torch import fx

from compilation.passes.base import GraphPass, PassContext
from compilation.shapes import type_of

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_VIEWS = (*_RESHAPES, aten.slice.Tensor, aten.expand.default, aten.alias.default, aten.detach.default)


def is_noop(node: fx.Node) -> bool:
    return node.target in _VIEWS and type_of(node.meta["val"]) == type_of(_source(node).meta["val"])


def remove_noops(graph: fx.Graph) -> int:
    removed = 0
    for node in graph.nodes:
        if node.target in _RESHAPES and _source(node).target in _RESHAPES and len(_source(node).users) == 1:
            first = _source(node)
            node.update_arg(0, _source(first))
            graph.erase_node(first)
            removed += 1
        if is_noop(node):
            node.replace_all_uses_with(_source(node))
            graph.erase_node(node)
            removed += 1
    return removed


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


class EliminateNoops(GraphPass):
    name = "eliminate_noops"

    def apply(self, module: fx.GraphModule, context: PassContext) -> int:
        return remove_noops(module.graph)
