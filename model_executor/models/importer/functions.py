"""Recognizes norms and activations by what they compute, whatever their source looks like."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from compilation.ops.reference import ACTIVATIONS
from model_executor.models.importer import raised
from model_executor.models.importer.origins import Node, origin_of
from model_executor.models.importer.program import (
    RESHAPE,
    Program,
    ancestors,
    evaluate,
    has_rows,
    shape_of,
    size_of,
)

aten = torch.ops.aten
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.var.correction, aten.linalg_vector_norm.default)
_CANDIDATES = 16


def raise_functions(program: Program) -> None:
    """Tries each call of a module that takes one value and gives one of that size."""
    calls = defaultdict(list)
    for node in program.graph.nodes:
        if node.op == "call_function" and has_rows(node):
            calls[origin_of(node).call].append(node)
    for nodes in calls.values():
        inside = set(nodes)
        inputs = {each for node in nodes for each in node.all_input_nodes if has_rows(each)} - inside
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        if len(inputs) == len(outputs) == 1 and all(map(_may_be_part, nodes)):
            _raise(program, inputs.pop(), outputs[0], nodes)
    for node in program.calls(aten.silu.default):
        node.target, node.args = raised.activate, (node.args[0], "silu")
    program.prune()


def _may_be_part(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or node.target in (
        RESHAPE,
        aten.gelu.default,
        aten.silu.default,
        *_REDUCTIONS,
    )


def _raise(program: Program, start: Node, end: Node, nodes: list[Node]) -> None:
    if size_of(start) != size_of(end) or {start.meta["val"].dtype, end.meta["val"].dtype} != {torch.float32}:
        return
    region = ancestors([end], lambda node: node is start)
    weights = [node for node in region if node.target is raised.weight]
    reduced = next((node.args[0] for node in nodes if node.target in _REDUCTIONS), None)
    width = size_of(start) if reduced is None else shape_of(reduced)[-1]
    if size_of(start) % width or any(shape_of(each) != (width,) for each in weights):
        return
    shape = [size for size in (size_of(start) // width,) if size > 1] + [width]
    generator = torch.Generator().manual_seed(0)
    values = {each: torch.randn(width, generator=generator) for each in weights}
    # Small rows show the epsilon, large ones any clamp, and the shift whether the mean is taken out.
    magnitudes = torch.tensor([1e-4, 1e-3, 1e-2, 1, 4, 1e3]).view(-1, *[1] * len(shape))
    x = (torch.randn(len(magnitudes), *shape, generator=generator) + 0.5) * magnitudes
    actual = evaluate(end, {start: x.view(-1, *shape_of(start)), **values}).reshape(x.shape)
    for function, *arguments in _activations(weights) if reduced is None else _norms(weights, region):
        expected: Tensor = function(x, *fx.map_arg(arguments, values.__getitem__))
        if torch.allclose(actual, expected, rtol=1e-5, atol=1e-5):
            with program.before(end):
                program.replace(end, program.emit(function, program.reshape(start, shape), *arguments))
            return


def _activations(weights: list[Node]) -> Iterator[tuple[Callable[..., Tensor], str]]:
    return ((raised.activate, name) for name in ACTIVATIONS if not weights)


def _norms(weights: list[Node], region: list[Node]) -> Iterator[tuple[Any, ...]]:
    numbers = {
        value for node in region for value in node.args if isinstance(value, float) and 0 < value < 0.1
    }
    offsets = (0.0, 1.0) if weights else (0.0,)
    for eps, offset in itertools.islice(itertools.product([*numbers, 0.0], offsets), _CANDIDATES):
        if len(weights) < 2:
            yield raised.rms_norm, next(iter(weights), None), eps, offset
        if len(weights) < 3:
            for scale, bias in itertools.permutations([*weights, None, None][:2]):
                yield raised.layer_norm, scale, bias, eps, offset
