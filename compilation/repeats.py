"""Spares the trace the layers that repeat, so that its time does not grow with the model's depth.

Of the alike modules in a ModuleList, Dynamo traces the first between two marks and meets the others as one
call each. The marked ops are then copied to those calls, before any pass sees the graph.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from compilation.errors import CompilationError
from compilation.ops import NAMESPACE
from compilation.program import module_state
from compilation.shapes import type_of
from compilation.torch_internals import tree_leaves

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
for _name in ("layer_begin", "layer_end", "layer_repeat"):
    _library.define(f"{_name}(int layer, Tensor[] values) -> Tensor")
    # A layer is taken to return the like of its first argument; `expand` checks that.
    _library.impl(_name, lambda _, values: values[0].new_empty(values[0].shape), "Meta")
_ops = getattr(torch.ops, NAMESPACE)
_BEGIN, _END, _REPEAT = _ops.layer_begin.default, _ops.layer_end.default, _ops.layer_repeat.default


class NotRepeatableError(CompilationError):
    """Alike layers are called in unlike ways."""


class Repeats:
    def __init__(self, module: nn.Module | None = None) -> None:
        lists = [part for part in module.modules() if isinstance(part, nn.ModuleList)] if module else []
        nested = {
            inner for outer in lists for layer in outer for inner in layer.modules() if inner is not layer
        }
        self._layers = list(dict.fromkeys(layer for outer in lists for layer in outer if layer not in nested))
        # For each layer that repeats an earlier one, the number of that one.
        self.originals: dict[int, int] = {}
        distinct: list[int] = []
        for number, layer in enumerate(self._layers):
            original = next((other for other in distinct if _alike(self._layers[other], layer)), None)
            if original is None:
                distinct.append(number)
            else:
                self.originals[number] = original

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        numbers = {*self.originals, *self.originals.values()}
        for number in numbers:
            layer = self._layers[number]
            own = None if number in self.originals else layer.forward
            layer.forward = functools.partial(_marked_forward, number, own)
        try:
            yield
        finally:
            for number in numbers:
                del self._layers[number].forward

    def expand(self, graph: fx.Graph, state_nodes: Mapping[int, fx.Node]) -> None:
        """`state_nodes` has the graph's input for each weight and buffer, by the tensor's id."""
        begins, ends = (graph.find_nodes(op="call_function", target=mark) for mark in (_BEGIN, _END))
        bodies = {begin.args[0]: (begin, end) for begin, end in zip(begins, ends, strict=True)}
        for call in graph.find_nodes(op="call_function", target=_REPEAT):
            original = self.originals[call.args[0]]
            if original not in bodies:
                raise NotRepeatableError("the first of them never runs")
            states = (module_state(self._layers[number]).values() for number in (original, call.args[0]))
            weights = [(state_nodes[id(a)], state_nodes[id(b)]) for a, b in zip(*states, strict=True)]
            _copy_body(*bodies[original], call, weights)
        for end in ends:
            _replace(end, end.args[1][0])
        for begin in begins:
            graph.erase_node(begin)


def _marked_forward(number: int, forward: Callable[..., Tensor] | None, *args: Any) -> Tensor:
    tensors = _flattened(args)
    if forward is None:
        return _REPEAT(number, tensors)
    _BEGIN(number, tensors)
    return _END(number, [forward(*args)])


def _flattened(value: Any) -> list[Any]:
    return (
        [leaf for item in value for leaf in _flattened(item)] if isinstance(value, (tuple, list)) else [value]
    )


def _copy_body(begin: Any, end: Any, call: Any, weights: list[tuple[fx.Node, fx.Node]]) -> None:
    if type_of(_values(begin.args[1])) != type_of(_values(call.args[1])):
        raise NotRepeatableError("their arguments differ")
    copies: dict[fx.Node, fx.Node] = {}
    for theirs, ours in [*zip(begin.args[1], call.args[1], strict=True), *weights]:
        if copies.setdefault(theirs, ours) is not ours:
            raise NotRepeatableError("the first is given one tensor twice")
    node = begin.next
    with call.graph.inserting_before(call):
        while node is not end:
            copies[node] = call.graph.node_copy(node, lambda source: copies.get(source, source))
            node = node.next
    (result,) = end.args[1]
    _replace(call, copies.get(result, result))


def _replace(mark: fx.Node, result: fx.Node) -> None:
    if type_of(mark.meta["val"]) != type_of(result.meta["val"]):
        raise NotRepeatableError("they return something unlike their first argument")
    mark.replace_all_uses_with(result)
    mark.graph.erase_node(mark)


def _values(nodes: list[fx.Node]) -> list[Any]:
    return [node.meta["val"] for node in nodes]


def _alike(first: nn.Module, second: nn.Module) -> bool:
    """The same classes and settings throughout, and weights of the same types."""
    settings, weights = zip(
        *((_settings(layer), module_state(layer)) for layer in (first, second)), strict=True
    )
    return settings[0] == settings[1] and all(
        name == other_name and type_of(tensor) == type_of(other)
        for (name, tensor), (other_name, other) in zip(weights[0].items(), weights[1].items(), strict=True)
    )


def _settings(layer: nn.Module) -> list[Any]:
    settings: list[Any] = [len(module_state(layer))]
    for path, part in layer.named_modules():
        for name, value in vars(part).items():
            if name in ("_parameters", "_buffers", "_modules"):
                value = {key: item is None for key, item in value.items()}
            comparable = name != "forward" and not any(hasattr(leaf, "shape") for leaf in tree_leaves(value))
            settings.append((path, type(part), name, type(value), value if comparable else object()))
    return settings
