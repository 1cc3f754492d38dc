"""Cuts the graph at the splitting ops, and finds the pieces that are the same code."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from compilation.program import Call
from compilation.shapes import type_of
from compilation.torch_internals import OpOverload, expression, schema


@dataclass(frozen=True)
class Piece:
    """Weights are inputs and names are anonymous, so every layer of one shape gives the same piece."""

    graph: fx.Graph
    # A splitting op runs as it is, between the compiled pieces.
    is_split_op: bool

    def input_values(self) -> list[Any]:
        return [node.meta.get("val") for node in self.graph.find_nodes(op="placeholder")]

    def source(self) -> str:
        return self.graph.python_code("self").src


@dataclass(frozen=True)
class SplitGraph:
    """Values are numbered: first the graph's inputs, then the outputs of each call."""

    pieces: list[Piece]
    calls: list[Call]
    output: int
    # For each call, the nodes of the whole graph that it stands for.
    segments: list[list[fx.Node]]


def op_name(node: fx.Node) -> str | None:
    """As namespace::name, whichever overload it calls."""
    return schema(node.target).name if isinstance(node.target, OpOverload) else None


def split_graph(graph: fx.Graph, splitting_ops: Collection[str]) -> SplitGraph:
    placeholders = graph.find_nodes(op="placeholder")
    size_inputs = {str(node.meta["val"]): node for node in placeholders if _is_size(node)}
    numbers = {node: number for number, node in enumerate([*placeholders, *graph.find_nodes(op="get_attr")])}
    pieces: list[Piece] = []
    known: dict[Any, int] = {}
    calls = []
    segments = _segments(graph, splitting_ops)
    for is_split_op, nodes in segments:
        piece_graph, inputs, outputs = _extract(nodes, size_inputs, _needed_later(nodes, size_inputs))
        piece = Piece(piece_graph, is_split_op)
        index = known.setdefault((piece.source(), type_of(piece.input_values())), len(pieces))
        if index == len(pieces):
            pieces.append(piece)
        input_numbers = [numbers[node] for node in inputs]
        calls.append(Call(index, input_numbers, [numbers.setdefault(node, len(numbers)) for node in outputs]))
    output = numbers[graph.output_node().all_input_nodes[0]]
    return SplitGraph(pieces, calls, output, [nodes for _, nodes in segments])


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _segments(graph: fx.Graph, splitting_ops: Collection[str]) -> list[tuple[bool, list[fx.Node]]]:
    """In program order, which is what orders the writes. Sizes are in none: each piece works out its own."""
    segments: list[tuple[bool, list[fx.Node]]] = []
    homes: dict[Any, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op != "call_function" or _is_size(node):
            continue
        if node.target is operator.getitem:  # a tuple cannot pass between pieces
            homes[node] = homes[node.args[0]]
        else:
            is_split_op = op_name(node) in splitting_ops
            if not segments or segments[-1][0] != is_split_op:
                segments.append((is_split_op, []))
            homes[node] = segments[-1][1]
        homes[node].append(node)
    return segments


def _needed_later(nodes: Sequence[fx.Node], size_inputs: Mapping[str, fx.Node]) -> list[fx.Node]:
    inside = set(nodes)

    def reads_from_outside(user: fx.Node) -> bool:
        if not _is_size(user):
            return user not in inside
        return str(user.meta["val"]) not in size_inputs and any(map(reads_from_outside, user.users))

    return [node for node in nodes if any(map(reads_from_outside, node.users))]


def _extract(
    nodes: Sequence[fx.Node], size_inputs: Mapping[str, fx.Node], outputs: list[fx.Node]
) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    graph = fx.Graph()
    inside = set(nodes)
    copies: dict[fx.Node, fx.Node] = {}
    inputs: list[fx.Node] = []

    def copy(node: fx.Node) -> fx.Node:
        if _is_size(node):
            node = size_inputs.get(str(node.meta["val"]), node)
        if node not in copies:
            if node in inside or (_is_size(node) and node.op != "placeholder"):
                args, kwargs = fx.map_arg((node.args, node.kwargs), copy)
                copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
            else:
                with graph.inserting_after(copies[inputs[-1]]) if inputs else graph.inserting_before():
                    copies[node] = graph.placeholder(f"input_{len(inputs)}")
                inputs.append(node)
            copies[node].meta = {**node.meta, "origin": node}
        return copies[node]

    for node in nodes:
        copy(node)
    # A piece's code does not read a size off the tensors that have it.
    for value in [node.meta["val"] for node in inputs if isinstance(node.meta.get("val"), torch.Tensor)]:
        for size in (*value.shape, *value.stride(), value.storage_offset()):
            for symbol in sorted(map(str, expression(size).free_symbols)):
                copy(size_inputs[symbol])
    graph.output(tuple(copies[node] for node in outputs))
    return graph, inputs, outputs
