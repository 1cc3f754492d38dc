"""Evaluates what a trace says of which token sees which."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from model_executor.models.importer.origins import Node, Refusal
from model_executor.models.importer.seams import MASK
from model_executor.models.importer.sizes import at_length, token_axes
from model_executor.models.importer.tracing import Trace

aten = torch.ops.aten
_MOST_MASK_ENTRIES = 1 << 25


def visible(queries: Tensor, keys: Tensor, window: int, chunk: int) -> Tensor:
    seen = keys <= queries
    seen = seen & (keys > queries - window) if window else seen
    return seen & (keys // chunk == queries // chunk) if chunk else seen


def require_one_whole_sequence(trace: Trace, mask: Node, length: int) -> None:
    """Transformers would also hide padding, and keep apart stretches whose positions start anew."""
    padding, positions = (source and Region(trace, source, mask).evaluate(length) for source in mask.args[2:])
    if padding is not None and not padding.all():
        raise Refusal("hides some of the tokens as padding", mask)
    if positions is not None and (positions.diff() != 1).any():
        raise Refusal("cuts the sequence where its positions jump", mask)


def as_predicate(trace: Trace, mask: Node) -> Callable[[Tensor, Tensor], Tensor]:
    predicate, zero = trace.predicates[mask.args[1]], torch.zeros((), dtype=torch.int64)

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        try:
            return predicate(zero, zero, queries, keys).expand(len(queries), len(keys))
        except Exception as error:  # It has the traced tensors only as stand-ins.
            raise Refusal("depends on more than the positions of a query and a key", mask) from error

    return sees


def find_two_sided_window(sees: Callable[[Tensor, Tensor], Tensor], length: int) -> int | None:
    """The distance from which no key is seen either way, or 0 if all are. None for any other mask."""
    keys = torch.arange(length)
    window = int((~sees(keys[:, None], keys[:1])).int().argmax())
    rows = _rows_to_check(window, length)
    return window if torch.equal((rows - keys).abs() < (window or length), sees(rows, keys)) else None


def find_reach(sees: Callable[[Tensor, Tensor], Tensor], length: int) -> tuple[int, int] | None:
    """The window and the chunk with which `visible` is this mask, on as many rows as can be afforded."""
    keys = torch.arange(length)
    size = int((~sees(keys[:, None], keys[:1])).int().argmax())
    rows = _rows_to_check(size, length)
    seen = sees(rows, keys)
    return next(
        (each for each in ((size, 0), (0, size)) if torch.equal(visible(rows, keys, *each), seen)), None
    )


def _rows_to_check(size: int, length: int) -> Tensor:
    edges = [edge + step for edge in (1, size, 2 * size, length - 2) for step in (-1, 0, 1)]
    spread = torch.randperm(length, generator=torch.Generator().manual_seed(0))[
        : _MOST_MASK_ENTRIES // length
    ]
    return torch.cat([torch.tensor(edges).clamp(0, length - 1), spread]).unique()[:, None]


class Region:
    """The ops that lead up to a value from constants, the number of tokens and any products of all pairs."""

    def __init__(self, trace: Trace, end: Node, reader: Node) -> None:
        self._trace, self._end = trace, end
        inputs = trace.module.graph.find_nodes(op="placeholder")[1:]
        self._tensors = dict(zip(inputs, trace.tensors.values(), strict=True))
        self.products, needed, pending = list[Node](), set(), [end]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                if node.target is aten.bmm.default and len(token_axes(node.meta["val"])) == 2:
                    self.products.append(node)
                elif node.op == "placeholder" and (node not in self._tensors or self._tensors[node].is_meta):
                    raise Refusal("takes something that tokens or weights change", reader)
                elif isinstance(node.meta["val"], Tensor) and not reads_only_shape(node):
                    pending += node.all_input_nodes
        self.nodes = sorted(needed)

    def describe(self) -> str:
        """Equal for layers that treat their scores alike."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        return str([self._describe(node, numbers) for node in self.nodes])

    def _constant(self, node: Node) -> Tensor | None:
        return (
            getattr(self._trace.module, str(node.target))
            if node.op == "get_attr"
            else self._tensors.get(node)
        )

    def _describe(self, node: Node, numbers: dict[Node, int]) -> Any:
        if (constant := self._constant(node)) is not None:
            return hash(constant.numpy().tobytes())
        if node in self.products or not isinstance(node.meta["val"], Tensor):
            return getattr(node.meta["val"], "shape", node.meta["val"])
        return node.target, fx.map_arg((node.args, node.kwargs), lambda source: numbers.get(source))

    def evaluate(self, length: int, score: float = 0.0) -> Tensor:
        """If every product is `score`."""
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            traced = node.meta["val"]
            if node in values or not isinstance(traced, Tensor):
                return values.get(node, at_length(traced, length))
            return torch.full((), score).to(traced.dtype).expand([at_length(n, length) for n in traced.shape])

        for node in self.nodes:
            if (constant := self._constant(node)) is not None:
                values[node] = constant
            elif node.target is MASK:
                positions = torch.arange(length)
                seen = as_predicate(self._trace, node)(positions[:, None], positions)
                values[node] = torch.where(seen, 0, torch.finfo().min)[None, None]
            elif node in self.products:
                values[node] = value_of(node).contiguous()
            elif isinstance(node.meta["val"], Tensor):
                args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
                values[node] = node.target(*args, **kwargs)
        return values[self._end]


def reads_only_shape(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return node.target is MASK or name.startswith("new_") or name.endswith("_like")
