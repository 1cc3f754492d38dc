"""Finds each attention in a trace, whether it came through the seam or is written out, and what it sees."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_executor.models.importer.masks import (
    Region,
    as_predicate,
    find_reach,
    find_two_sided_window,
    reads_only_shape,
    require_one_whole_sequence,
)
from model_executor.models.importer.origins import Node, Refusal
from model_executor.models.importer.seams import ATTEND, ATTEND_BY_DISTANCE, MASK
from model_executor.models.importer.sizes import row_shape, token_axes
from model_executor.models.importer.tracing import Trace

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_COPIES = (*_RESHAPES, aten.clone.default, aten._to_copy.default, aten.detach.default, aten.alias.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
# Attention that is written out is checked on whole matrices of scores, and so only up to this length.
MOST_INLINE_TOKENS = 2048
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
    # Whether it looks both ways. In place of sinks, it may then have a bias for each head and distance.
    two_sided: bool = False


def attention_site(query: Any, key: Any, value: Any, sinks: Any, scoring: Scoring) -> None:
    """Marks an attention in the trace. Each tensor has a token's heads in order, each with its features."""


def mark_attention(trace: Trace, context: int, pools: bool = False) -> int:
    """Returns the context length up to which all is checked. Only a model that `pools` may look ahead."""
    graph = trace.module.graph
    for mask in graph.find_nodes(op="call_function", target=MASK):
        require_one_whole_sequence(trace, mask, context)
    reach_of = functools.cache(lambda mask: find_reach(as_predicate(trace, mask), context))
    window_of = functools.cache(lambda mask: find_two_sided_window(as_predicate(trace, mask), context))
    for node in graph.find_nodes(op="call_function", target=ATTEND):
        query, key, value, mask, sinks, scale, softcap = node.args
        while mask.target in (*_COPIES, aten.slice.Tensor) and _same_shape(mask, mask.args[0]):
            mask = mask.args[0]
        if mask.target is not MASK:
            raise Refusal("changes the attention mask", mask)
        heads = query.meta["val"].shape[1]
        if (reach := reach_of(mask)) is not None:
            scoring = Scoring(heads, scale, *reach, softcap)
        elif not pools:
            raise Refusal("is not causal, with or without a window or chunks", mask)
        elif (window := window_of(mask)) is None:
            raise Refusal("is neither causal nor the same both ways", mask)
        elif softcap or sinks is not None or value.meta["val"].shape[3] != key.meta["val"].shape[3]:
            raise Refusal("looks both ways with a softcap, sinks or a value size of its own", node)
        else:
            scoring = Scoring(heads, scale, window, two_sided=True)
        node.target, node.args = attention_site, (query, key, value, sinks, scoring)
    for node in graph.find_nodes(op="call_function", target=ATTEND_BY_DISTANCE):
        *operands, scale = node.args
        scoring = Scoring(operands[0].meta["val"].shape[1], scale, two_sided=True)
        node.target, node.args = attention_site, (*operands, scoring)

    probed: dict[str, Scoring] = {}
    for weighted in graph.find_nodes(op="call_function", target=aten.bmm.default):
        softmax = weighted.args[0]
        while softmax.target in _COPIES:
            softmax = softmax.args[0]
        if softmax.target in _SOFTMAXES and len(token_axes(softmax.meta["val"])) == 2:
            context = min(context, MOST_INLINE_TOKENS)
            scores = _Scores(trace, softmax)
            if (description := scores.region.describe()) not in probed:
                probed[description] = scores.probe(context)
            weighted.target = attention_site
            weighted.args = (*scores.product.args, weighted.args[1], None, probed[description])
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    return context


def _same_shape(first: Node, second: Node) -> bool:
    return str(first.meta["val"].shape) == str(second.meta["val"].shape)


class _Scores:
    """The ops from a product of queries and keys up to its softmax."""

    def __init__(self, trace: Trace, softmax: Node) -> None:
        self._softmax, self.region = softmax, Region(trace, softmax.args[0], softmax)
        if len(self.region.products) != 1 or (softmax.args[1] + 1) % softmax.meta["val"].ndim:
            raise Refusal("is not over one product of queries and keys", softmax)
        (self.product,) = scores = list(self.region.products)
        for node in self.region.nodes:
            if not reads_only_shape(node) and any(source in scores for source in node.all_input_nodes):
                if not _keeps_scores_apart(node):
                    raise Refusal("mixes the scores of different tokens", node)
                scores.append(node)

    def _evaluate(self, length: int, score: float) -> Tensor:
        """What the softmax is given, as [heads, queries, keys], if every product is `score`."""
        heads = row_shape(self.product.meta["val"])[0]
        return self.region.evaluate(length, score).reshape(heads, length, length)

    def probe(self, length: int) -> Scoring:
        short, positions = min(length, 64), torch.arange(length)
        zero = self._evaluate(length, 0.0)
        seen = zero - zero.diagonal(0, 1, 2)[..., None] > _HIDDEN
        reach = find_reach(lambda queries, keys: seen[0][queries, keys], length)
        if reach is None or not torch.equal(seen, seen[:1].expand_as(seen)):
            raise Refusal("is not causal, with or without a window or chunks", self._softmax)
        # From the first key that the last query sees, since a long baseline divides the rounding.
        span = int(seen[0, -1].sum()) - 1
        slopes = (zero[:, -1, -1].double() - zero[:, -1, -1 - span]) / max(span, 1)
        scale = float((self._evaluate(short, 2.0**20) - self._evaluate(short, 0.0))[0, 0, 0]) / 2**20
        for size, score in ((length, 0.0), (short, 1.0), (length, -300.0)):
            actual = self._evaluate(size, score) if score else zero
            # Softmax ignores what is added to a whole row.
            shift = (zero if size == length else self._evaluate(size, 0.0)).diagonal(0, 1, 2)[..., None]
            for head, slope in enumerate(slopes.tolist()):
                expected = shift[head] + score * scale + slope * (positions[:size] - positions[:size, None])
                close = torch.isclose(actual[head], expected, rtol=1e-5, atol=1e-4 + 1e-6 * size * abs(slope))
                if not (close | ~seen[0, :size, :size]).all():
                    raise Refusal("takes scores that are not a scaled product plus ALiBi", self._softmax)
        return Scoring(len(zero), scale, *reach, slopes=tuple(slopes.tolist()) if slopes.any() else ())


def _keeps_scores_apart(node: Node) -> bool:
    """Whether each score of its result comes from the one of the same query and key."""
    value, name = node.meta["val"], node.target.__name__.partition(".")[0]
    is_elementwise = torch.Tag.pointwise in node.target.tags or name in ("masked_fill", "where")
    return (is_elementwise or node.target in _COPIES) and token_axes(value) == [
        value.ndim - 2,
        value.ndim - 1,
    ]
