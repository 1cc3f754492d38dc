"""Finds the kernels in Inductor's output that do the work of each node of a piece."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from compilation.descriptions import op_family, op_label
from compilation.lineage import needs_no_code

_SOURCE_NODES = re.compile(r"Source Nodes: \[(.*?)\]")
_DEFINITION = re.compile(r"(\w+) = async_compile\.")
_LAUNCH = re.compile(
    r"\s+(?:\w+ = )?((?:torch\.ops|aten)\.[\w.]+|extern_kernels\.\w+|(?:cpp|triton)_\w+)(?:\.run)?\("
)
# Inductor may call one of these for another.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class Kernel(NamedTuple):
    name: str
    # Of its definition if it is generated, else of its call. Lines count from 1.
    line: int
    generated: bool


class _Launch(NamedTuple):
    kernel: Kernel
    # Those whose work it does, and for a call those that made its inputs.
    nodes: list[str]


def link_nodes(graph: fx.Graph, source: str, cpp_comments: Mapping[str, str]) -> dict[str, list[Kernel]]:
    """Inductor may compute a node again in each kernel that reads it. A view or an allocation is in none."""
    launches = _launches(source, cpp_comments)
    nodes = [node for node in graph.nodes if node.op == "call_function" and not needs_no_code(node)]
    calls = _own_calls(nodes, [launch for launch in launches if not launch.kernel.generated])
    links: dict[str, list[Kernel]] = {}
    for node in nodes:
        naming = list(dict.fromkeys(launch.kernel for launch in launches if node.name in launch.nodes))
        if node in calls:
            links[node.name] = [calls[node]]
        elif node.target is operator.getitem:
            links[node.name] = links[node.all_input_nodes[0].name]
        else:
            generated = [kernel for kernel in naming if kernel.generated]
            # An add may have turned the mm before it into addmm, and an op may have become other calls.
            joined = [calls[each] for each in node.all_input_nodes if each in calls and calls[each] in naming]
            links[node.name] = generated + joined or [each for each in naming if each not in calls.values()]
    return links


def _own_calls(nodes: Sequence[fx.Node], launches: Sequence[_Launch]) -> dict[fx.Node, Kernel]:
    """The nodes that stay calls of their op. Those that no comment leads to are taken in their order."""
    clues: list[Callable[[fx.Node, _Launch], bool]] = [
        lambda node, launch: node.name in launch.nodes,
        lambda node, launch: any(user.name in launch.nodes for user in node.users),
        lambda *_: True,
    ]
    free, calls = list(launches), {}
    for clue in clues:
        for node in (node for node in nodes if node not in calls):
            if launch := next((each for each in free if _calls_op(each, node) and clue(node, each)), None):
                calls[node] = launch.kernel
                free.remove(launch)
    return calls


def _calls_op(launch: _Launch, node: fx.Node) -> bool:
    ours, theirs = op_family(op_label(node)), op_family(launch.kernel.name)
    return ours == theirs or (ours in _PRODUCTS and theirs in _PRODUCTS)


def _launches(source: str, cpp_comments: Mapping[str, str]) -> list[_Launch]:
    definitions, launches, comment = {}, [], ""
    for number, line in enumerate(source.splitlines(), start=1):
        if _SOURCE_NODES.search(line):
            comment = line
        elif defined := _DEFINITION.match(line):
            definitions[defined[1]], comment = number, ""
        elif called := _LAUNCH.match(line):
            name, named = called[1], _SOURCE_NODES.findall(cpp_comments.get(called[1], comment))
            kernel = Kernel(
                name.removeprefix("torch.ops."), definitions.get(name, number), name in definitions
            )
            launches.append(_Launch(kernel, ", ".join(named).split(", ")))
            comment = ""
    return launches
