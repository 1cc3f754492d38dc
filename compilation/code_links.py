"""Finds the line of Inductor's output that does the work of each node of a piece."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from compilation.descriptions import op_label

_SOURCE_NODES = re.compile(r"Source Nodes: \[(.*?)\]")
_DEFINITION = re.compile(r"(\w+) = async_compile\.")
_LAUNCH = re.compile(r"\s+(?:\w+ = )?(torch\.ops\.[\w.]+|extern_kernels\.\w+|(?:cpp|triton)_\w+)(?:\.run)?\(")


class _Launch(NamedTuple):
    callee: str
    # Of the kernel's definition if it is generated, else of the call.
    line: int
    nodes: list[str]


def link_nodes(graph: fx.Graph, source: str, cpp_comments: Mapping[str, str]) -> dict[str, int]:
    """Lines count from 1. A node that needs no code, such as a view, may have none."""
    launches = _launches(source, cpp_comments)
    lines = {}
    for node in graph.nodes:
        if node.op == "call_function":
            op = op_label(node)
            own = (f"torch.ops.{op}", f"torch.ops.{op}.default", f"extern_kernels.{op.removeprefix('aten.')}")
            calls = [launch for launch in launches if launch.callee in own]
            # Inductor also names a node beside the kernels that feed it, and beside those that it feeds.
            naming = [launch for launch in calls or launches if node.name in launch.nodes]
            if found := naming or calls:
                lines[node.name] = found[0].line
    return lines


def _launches(source: str, cpp_comments: Mapping[str, str]) -> list[_Launch]:
    definitions, launches, comment = {}, [], ""
    for number, line in enumerate(source.splitlines(), start=1):
        if _SOURCE_NODES.search(line):
            comment = line
        elif defined := _DEFINITION.match(line):
            definitions[defined[1]], comment = number, ""
        elif called := _LAUNCH.match(line):
            named = _SOURCE_NODES.search(cpp_comments.get(called[1], comment))
            nodes = named[1].split(", ") if named else []
            launches.append(_Launch(called[1], definitions.get(called[1], number), nodes))
            comment = ""
    return launches
