"""Finds each attention in a trace, whether it came through the seam or is written out, and what it sees."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from model_executor.models.importer.origins import Node, Refusal
from model_executor.models.importer.seams import ATTEND, MASK
from model_executor.models.importer.sizes import at_length, row_shape, token_axes
from model_executor.models.importer.tracing import Trace

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_COPIES = (*_RESHAPES, aten.clone.default, aten._to_copy.default, aten.detach.default, aten.alias.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
# Attention that is written out is checked on whole matrices of scores, and so only up to this length.
MOST_INLINE_TOKENS = 2048
_MOST_MASK_ENTRIES = 1 << 25
# A score this far below another's has no weight in fp32.
_HIDDEN = -5000


class Scoring(NamedTuple):
    heads: int
    scale: float
    window: int = 0
    chunk: int = 0
    softcap: float = 0.0
    # ALiBi's, for each head.
    slopes: tuple[float, ...] = ()


def attention_site(query: Any, key: Any, value: Any, sinks: Any, scoring: Scoring) -> None:
    """Marks an attention in the trace. Each tensor has a token's heads in order, each with its features."""


def mark_attention(trace: Trace, context: int) -> int:
    """Returns the context length up to which all is checked."""
    graph = trace.module.graph
    reach_of = functools.cache(lambda mask: _reach(_as_mask(trace, mask), context))
    for node in graph.find_nodes(op="call_function", target=ATTEND):
        query, key, value, mask, sinks, scale, softcap = node.args
        while mask.target in (*_COPIES, aten.slice.Tensor) and _same_shape(mask, mask.args[0]):
            mask = mask.args[0]
        if mask.target is not MASK:
            raise Refusal("changes the attention mask", mask)
        if (reach := reach_of(mask)) is None:
            raise Refusal("is not causal, with or without a window or chunks", mask)
        scoring = Scoring(query.meta["val"].shape[1], scale, *reach, softcap)
        node.target, node.args = attention_site, (query, key, value, sinks, scoring)

    probed: dict[str, Scoring] = {}
    for weighted in graph.find_nodes(op="call_function", target=aten.bmm.default):
        softmax = weighted.args[0]
        while softmax.target in _COPIES:
            softmax = softmax.args[0]
        if softmax.target in _SOFTMAXES and len(token_axes(softmax.meta["val"])) == 2:
            context = min(context, MOST_INLINE_TOKENS)
            scores = _Scores(trace, softmax)
            if scores.description not in probed:
                probed[scores.description] = scores.probe(context)
            weighted.target = attention_site
            weighted.args = (*scores.product.args, weighted.args[1], None, probed[scores.description])
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    return context


def visible(queries: Tensor, keys: Tensor, window: int, chunk: int) -> Tensor:
    seen = keys <= queries
    seen = seen & (keys > queries - window) if window else seen
    return seen & (keys // chunk == queries // chunk) if chunk else seen


def _same_shape(first: Node, second: Node) -> bool:
    return str(first.meta["val"].shape) == str(second.meta["val"].shape)


def _as_mask(trace: Trace, mask: Node) -> Callable[[Tensor, Tensor], Tensor]:
    predicate, zero = trace.predicates[mask.args[1]], torch.zeros((), dtype=torch.int64)

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        try:
            return predicate(zero, zero, queries, keys).expand(len(queries), len(keys))
        except Exception as error:  # It has the traced tensors only as stand-ins.
            raise Refusal("depends on more than the positions of a query and a key", mask) from error

    return sees


def _reach(sees: Callable[[Tensor, Tensor], Tensor], length: int) -> tuple[int, int] | None:
    """The window and the chunk with which `visible` is this mask, on as many rows as can be afforded."""
    keys = torch.arange(length)
    size = int((~sees(keys[:, None], keys[:1])).int().argmax())
    edges = [edge + step for edge in (1, size, 2 * size, length - 2) for step in (-1, 0, 1)]
    spread = torch.randperm(length, generator=torch.Generator().manual_seed(0))[
        : _MOST_MASK_ENTRIES // length
    ]
    rows = torch.cat([torch.tensor(edges).clamp(0, length - 1), spread]).unique()[:, None]
    seen = sees(rows, keys)
    return next(
        (each for each in ((size, 0), (0, size)) if torch.equal(visible(rows, keys, *each), seen)), None
    )


class _Scores:
    """The ops from a product of queries and keys up to its softmax."""

    def __init__(self, trace: Trace, softmax: Node) -> None:
        self._trace, self._softmax = trace, softmax
        inputs = trace.module.graph.find_nodes(op="placeholder")[1:]
        self._tensors = dict(zip(inputs, trace.tensors.values(), strict=True))
        needed, pending, products = set(), [softmax.args[0]], []
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                if node.target is aten.bmm.default and len(token_axes(node.meta["val"])) == 2:
                    products.append(node)
                elif node.op == "placeholder" and (node not in self._tensors or self._tensors[node].is_meta):
                    raise Refusal("takes scores that tokens or weights bias", softmax)
                elif isinstance(node.meta["val"], Tensor) and not _reads_only_shape(node):
                    pending += node.all_input_nodes
        if len(products) != 1 or softmax.args[1] % softmax.meta["val"].ndim != softmax.meta["val"].ndim - 1:
            raise Refusal("is not over one product of queries and keys", softmax)
        self.product, self._nodes = products[0], sorted(needed)
        # Equal for layers that treat their scores alike.
        numbers = {node: number for number, node in enumerate(self._nodes)}
        self.description = str([self._describe(node, numbers) for node in self._nodes])

    def probe(self, length: int) -> Scoring:
        short, positions = min(length, 64), torch.arange(length)
        zero = self._evaluate(length, 0.0)
        seen = zero - zero.diagonal(0, 1, 2)[..., None] > _HIDDEN
        reach = _reach(lambda queries, keys: seen[0][queries, keys], length)
        if reach is None or not torch.equal(seen, seen[:1].expand_as(seen)):
            raise Refusal("is not causal, with or without a window or chunks", self._softmax)
        # From the first key that the last query sees, since a long baseline divides the rounding.
        span = int(seen[0, -1].sum()) - 1
        slopes = (zero[:, -1, -1].double() - zero[:, -1, -1 - span]) / max(span, 1)
        scale = float((self._evaluate(short, 2.0**20) - self._evaluate(short, 0.0))[0, 0, 0]) / 2**20
        for size, score in ((length, 0.0), (short, 1.0), (short, -300.0)):
            actual = self._evaluate(size, score) if score else zero
            # Softmax ignores what is added to a whole row.
            shift = (self._evaluate(size, 0.0) if score else zero).diagonal(0, 1, 2)[..., None]
            for head, slope in enumerate(slopes.tolist()):
                expected = shift[head] + score * scale + slope * (positions[:size] - positions[:size, None])
                close = torch.isclose(actual[head], expected, rtol=1e-5, atol=1e-4 + 1e-6 * size * abs(slope))
                if not (close | ~seen[0, :size, :size]).all():
                    raise Refusal("takes scores that are not a scaled product plus ALiBi", self._softmax)
        return Scoring(len(zero), scale, *reach, slopes=tuple(slopes.tolist()) if slopes.any() else ())

    def _constant(self, node: Node) -> Tensor | None:
        return (
            getattr(self._trace.module, str(node.target))
            if node.op == "get_attr"
            else self._tensors.get(node)
        )

    def _describe(self, node: Node, numbers: dict[Node, int]) -> Any:
        if (constant := self._constant(node)) is not None:
            return hash(constant.numpy().tobytes())
        if node is self.product or not isinstance(node.meta["val"], Tensor):
            return getattr(node.meta["val"], "shape", node.meta["val"])
        return node.target, fx.map_arg((node.args, node.kwargs), lambda source: numbers.get(source))

    def _evaluate(self, length: int, score: float) -> Tensor:
        """What the softmax is given, as [heads, queries, keys], if every product is `score`."""
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            traced = node.meta["val"]
            if node in values or not isinstance(traced, Tensor):
                return values.get(node, at_length(traced, length))
            return torch.full((), score).to(traced.dtype).expand([at_length(n, length) for n in traced.shape])

        for node in self._nodes:
            if (constant := self._constant(node)) is not None:
                values[node] = constant
            elif node.target is MASK:
                positions = torch.arange(length)
                seen = _as_mask(self._trace, node)(positions[:, None], positions)
                values[node] = torch.where(seen, 0, torch.finfo().min)[None, None]
            elif node is self.product:
                values[node] = value_of(node).contiguous()
            elif isinstance(node.meta["val"], Tensor):
                args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
                values[node] = node.target(*args, **kwargs)
        return values[self._softmax.args[0]].reshape(row_shape(self.product.meta["val"])[0], length, length)


def _reads_only_shape(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return node.target is MASK or name.startswith("new_") or name.endswith("_like")
