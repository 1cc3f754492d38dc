"""Raises products with weights to linear layers, and merges those that a kernel can run together."""

import math
from typing import Any

import torch
from torch import fx

from compilation.ops.lora import MAX_SOURCES
from model_executor.models.importer import raised
from model_executor.models.importer.origins import Node, origin_of
from model_executor.models.importer.program import (
    RESHAPE,
    SLICE,
    Program,
    ancestors,
    bare,
    has_rows,
    readers,
    shape_of,
    size_of,
)

aten = torch.ops.aten
_VIEWS = (RESHAPE, aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default)
# The activations that `gated_activation` has kernels for.
_GATES = ("silu", "gelu_tanh", "gelu")
LAYERS = (raised.linear, raised.routed_linear, raised.embedding, *raised.MIXERS)


def raise_linears(program: Program) -> None:
    """A classifier's head is left as it is: it is tiny, and so stays in fp32 whatever is quantized."""
    head = program.calls(raised.pooled)
    for node in program.calls(aten.matmul.default):
        if head and node > head[0]:
            break
        x, matrix = node.args
        if has_rows(matrix) and not has_rows(x) and shape_of(matrix)[-1] == 1:  # a weight times a column
            with program.before(node):
                x, matrix = matrix, program.emit(aten.transpose.int, x, -1, -2)
        if not has_rows(x) or (found := _weight_behind(matrix)) is None:
            continue
        weight, transposed = found
        depth, stack = shape_of(matrix)[-2], shape_of(weight)[:-2]
        if size_of(x) != depth * math.prod(stack):
            continue
        with program.before(node):
            if stack:
                rows = program.reshape(x, [*stack, depth])
                ids = _experts_with_inputs(program, rows)
                program.replace(node, program.emit(raised.routed_linear, rows, ids, weight, transposed))
                continue
            rows, (adder, bias) = program.reshape(x, [depth]), _bias_after(node)
            program.replace(
                adder or node, program.emit(raised.linear, rows, [weight], [bias] if bias else [], transposed)
            )
    program.prune()


def _experts_with_inputs(program: Program, rows: Node) -> Node:
    """Llama 4 runs every expert, on zeros where it is not chosen. The kernel skips those, with the id -1."""
    is_used = program.emit(aten.any.dim, program.emit(aten.ne.Scalar, rows, 0), 2)
    experts = torch.arange(shape_of(rows)[0])
    return program.emit(
        aten.where.self, is_used, *map(program.constant, (experts, torch.full_like(experts, -1)))
    )


def _weight_behind(matrix: Node) -> tuple[Node, bool] | None:
    """The weight that it is a view of, and whether that is stored as [inputs, outputs]."""
    weight = matrix
    while weight.target in _VIEWS:
        weight = weight.args[0]
    if (
        weight.target is not raised.weight
        or size_of(weight) != size_of(matrix)
        or len(shape_of(weight)) not in (2, 3)
    ):
        return None
    view, whole = matrix.meta["val"], weight.meta["val"]
    for transposed, stored in ((False, whole.mT), (True, whole)):
        sizes = [
            [pair for pair in zip(x.shape, x.stride(), strict=True) if pair[0] != 1] for x in (view, stored)
        ]
        if sizes[0] == sizes[1] and view.shape[-2:] == stored.shape[-2:]:
            return weight, transposed
    return None


def _bias_after(product: Node) -> tuple[Node | None, Node | None]:
    adder, *others = readers(product)
    if not others and adder.target is aten.add.Tensor and adder.kwargs.get("alpha", 1) == 1:
        for term in map(bare, adder.args):
            is_vector = getattr(term, "target", None) is raised.weight and shape_of(term) == (
                size_of(product),
            )
            if is_vector and size_of(adder) == size_of(product):
                return adder, term
    return None, None


def merge_linears(program: Program, is_alike: Any) -> None:
    """`is_alike` says whether weights of these names are divided among ranks in the same way."""

    def merge(linears: list[Node]) -> Node | None:
        first, weights = min(linears), [each for linear in linears for each in linear.args[1]]
        kinds = {
            (bare(x), origin_of(each).stage, bool(biases), layout)
            for each in linears
            for x, _, biases, layout in [each.args]
        }
        if (
            len(kinds) > 1
            or not len(linears) == len(weights) <= MAX_SOURCES
            or not is_alike([each.args[0] for each in weights])
        ):
            return None
        with program.before(first):
            biases = [each for linear in linears for each in linear.args[2]]
            merged, start = program.emit(raised.linear, first.args[0], weights, biases, first.args[3]), 0
            parts = []
            for linear in linears:
                parts.append(program.emit(SLICE, merged, 1, start, start := start + size_of(linear)))
        for linear, part in zip(linears, parts, strict=True):
            program.replace(linear, part)
        return merged

    for site in program.calls(raised.attention):
        sources = [
            each
            for part in site.args[:3]
            for each in ancestors([part], _is_layer)
            if each.target is raised.linear
        ]
        by_input: dict[Node, list[Node]] = {}
        for linear in dict.fromkeys(sources):
            by_input.setdefault(bare(linear.args[0]), []).append(linear)
        for linears in by_input.values():
            merged = merge(linears) if len(linears) > 1 else linears[0]
            if merged is not None and all(size_of(each) % size_of(site.args[1]) == 0 for each in linears):
                merged.meta["balanced_parts"] = size_of(merged) // size_of(site.args[1])
    for product in program.calls(aten.mul.Tensor):
        for activated, up in (map(bare, product.args), map(bare, product.args[::-1])):
            if getattr(activated, "target", None) is raised.activate and isinstance(up, fx.Node):
                gate, activation = bare(activated.args[0]), activated.args[1]
                if (
                    activation in _GATES
                    and size_of(gate) == size_of(up) == size_of(product)
                    and gate is not up
                ):
                    both_linear = gate.target is up.target is raised.linear
                    if source := merge([gate, up]) if both_linear else _halved(gate, up):
                        _gate(program, product, source, activation)
                        break
    program.prune()


def _is_layer(node: Node) -> bool:
    return node.target in LAYERS


def _halved(gate: Node, up: Node) -> Node | None:
    """The layer whose two halves they are."""
    if (
        gate.target is up.target is SLICE
        and (source := bare(gate.args[0])) is bare(up.args[0])
        and _is_layer(source)
    ):
        width = shape_of(source)[-1]
        cuts = [
            (
                shape_of(each.args[0])[-1],
                shape_of(each)[-1],
                each.meta["val"].storage_offset(),
                each.meta["val"].stride(-1),
            )
            for each in (gate, up)
        ]
        if (
            cuts == [(width, width / 2, 0, 1), (width, width / 2, width / 2, 1)]
            and source.target not in raised.MIXERS
        ):
            return source
    return None


def _gate(program: Program, product: Node, source: Node, activation: str) -> None:
    if source.target is raised.linear:
        source.meta["parts"] = 2
        with program.before(product):
            program.replace(product, program.emit(raised.gated_activation, source, activation))
