"""Writes the code of a CPU piece that only calls our kernels.

Inductor would write the same calls, but takes seconds to import and to find that it has nothing to generate.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from compilation import torch_internals
from compilation.ops.registry import recordable_kernels
from compilation.torch_internals import OpOverload, expression

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)


def direct_source(graph: fx.Graph) -> str | None:
    """It defines `call`, and serves every size. None if the piece has any other work."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not _is_size(node)]
    if not all(map(_is_direct, nodes)) or not any(node.target in recordable_kernels for node in nodes):
        return None
    given = {expression(node.meta["val"]) for node in graph.find_nodes(op="placeholder") if _is_size(node)}
    if any(expression(node.meta["val"]).free_symbols - given for node in graph.nodes if _is_size(node)):
        return None  # a size that is read from a tensor's content
    return _Writer(graph).source([node for node in nodes if not _is_split(node)])


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _is_split(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) and not isinstance(node.meta["val"], Tensor)


def _viewed(node: fx.Node) -> fx.Node | None:
    """The tensor whose memory the node shows in another shape."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view = isinstance(maker.target, OpOverload) and maker.target.is_view
    return maker.all_input_nodes[0] if is_view or maker.target is aten._unsafe_view.default else None


def _is_direct(node: fx.Node) -> bool:
    if (base := _viewed(node)) is None:
        return node.target in recordable_kernels or node.target in (*_ALLOCATIONS, operator.getitem)
    views = torch_internals.tree_leaves(node.meta["val"])
    # An op that may give a view, such as a reshape, may also copy.
    always = node.target is operator.getitem or not torch_internals.is_composite(node.target)  # type: ignore[arg-type]
    return always and all(view.dtype == base.meta["val"].dtype and not view.is_neg() for view in views)


class _Writer:
    def __init__(self, graph: fx.Graph) -> None:
        self._output = graph.output_node()
        self._inputs = {node: f"arg{at}_1" for at, node in enumerate(graph.find_nodes(op="placeholder"))}

    def source(self, nodes: list[fx.Node]) -> str:
        lines = [f"{', '.join(self._inputs.values())}, = args", "args.clear()"]
        lines += [f"{self._text(node)} = {name}" for node, name in self._inputs.items() if _is_size(node)]
        last_readers = {source: node for node in [*nodes, self._output] for source in _read_by(node)}
        checked = set()
        for node in nodes:
            if (base := _viewed(node)) and base not in checked:
                checked.add(base)
                lines.append(f"assert_size_stride({self._text(base)}, {self._layout(base)})")
            lines.append(f"{node.name} = {self._call(node)}")
            # Its memory can then hold a later result.
            lines += [f"del {self._text(each)}" for each in _read_by(node) if last_readers[each] is node]
        lines.append(f"return tuple({self._text(self._output.args[0])})")
        return "def call(args):\n" + "".join(f"    {line}\n" for line in lines)

    def _call(self, node: fx.Node) -> str:
        value = node.meta.get("val")
        if base := _viewed(node):
            offset = self._text(node.meta["val"].storage_offset() - base.meta["val"].storage_offset())
            return f"reinterpret_tensor({self._text(base)}, {self._layout(node)}, {offset})"
        if node.target in _ALLOCATIONS:
            assert value is not None
            return f"empty_strided_cpu({self._layout(node)}, {value.dtype})"
        if node.target is operator.getitem:
            return f"{self._text(node.args[0])}[{node.args[1]}]"
        named = (f"{name}={self._text(each)}" for name, each in node.kwargs.items())
        return f"torch.ops.{node.target}({', '.join([*map(self._text, node.args), *named])})"

    def _layout(self, node: fx.Node) -> str:
        parts = node.meta["val"].shape, node.meta["val"].stride()
        return ", ".join(f"({', '.join(map(self._text, part))}{',' * (len(part) == 1)})" for part in parts)

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._text(value.meta["val"]) if _is_size(value) else self._inputs.get(value, value.name)
        if isinstance(value, torch.SymInt):
            return torch_internals.as_python(expression(value))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        return repr(value)


def _read_by(node: fx.Node) -> list[fx.Node]:
    if node.target in _ALLOCATIONS:
        return []
    return [base] if (base := _viewed(node)) else [x for x in node.all_input_nodes if not _is_size(x)]
