"""Says why a pass did not match where it nearly did. Only a dump runs this."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from compilation.descriptions import model_frame, op_label
from compilation.lineage import needs_no_code
from compilation.passes.base import GraphPass, PassContext
from compilation.passes.matching import Match, candidates, find_matches, is_size
from compilation.passes.noops import is_noop
from compilation.passes.pattern import PatternPass, Refusal, Rewriter, mismatch
from compilation.passes.plain_misses import plain_reasons

# The share of a pattern's ops that must be in place for a miss to count as near.
_NEAR = 0.6
_MOST_REPORTED = 6


class Spot(NamedTuple):
    """The node at which the pass gave up, and those around it that are as it wants them."""

    culprit: fx.Node
    others: Sequence[fx.Node] = ()


@dataclass
class NearMiss:
    reason: str
    # The model's file and line, if the graph has them.
    place: str | None = None
    # Both are 0 unless a pattern was laid over the graph.
    agreeing_ops: int = 0
    pattern_ops: int = 0
    # Each that misses in this way, since layers repeat.
    spots: list[Spot] = field(default_factory=list)


def find_near_misses(
    graph_pass: GraphPass, graph: fx.Graph, context: PassContext, matches: int
) -> list[NearMiss]:
    """In the graph as the pass left it, nearest first."""
    if reasons := plain_reasons(graph_pass, graph, context, matches):
        return _merged(NearMiss(text, spots=[*map(Spot, nodes)]) for text, nodes in reasons)
    if isinstance(graph_pass, PatternPass):
        return _merged(_pattern_misses(graph_pass, graph, context, matches))
    return []


def _merged(misses: Iterable[NearMiss]) -> list[NearMiss]:
    alike: dict[tuple[str, str | None, int], NearMiss] = {}
    for miss in misses:
        if (first := alike.setdefault((miss.reason, miss.place, miss.agreeing_ops), miss)) is not miss:
            first.spots += miss.spots
    return list(alike.values())[:_MOST_REPORTED]


def _pattern_misses(
    graph_pass: PatternPass, graph: fx.Graph, context: PassContext, matches: int
) -> Iterable[NearMiss]:
    """With no matches, the nearest counts however far."""
    rewriters = [Rewriter(each, context) for each in graph_pass.patterns(context) if each.may_occur(graph)]
    if not rewriters:
        return [] if matches else [NearMiss("it has no pattern for these settings")]
    noops = set(filter(is_noop, graph.nodes))
    nodes = [node for node in graph.nodes if node.op == "call_function" and node not in noops]
    nearest = [max((_Attempt(rewriter, node, noops) for rewriter in rewriters), key=_share) for node in nodes]
    best = max(map(_share, nearest), default=0)
    if best < _NEAR and not matches:
        present = {node.target for node in nodes}
        absent = min(
            ({op_label(op) for op in _ops(each.outline) if op.target not in present} for each in rewriters),
            key=len,
        )
        if absent:
            return [NearMiss(f"the graph has no {' and no '.join(sorted(absent))}")]
    least = _NEAR if matches else min(_NEAR, best)
    near = sorted((attempt for attempt in nearest if _share(attempt) >= least), key=_share, reverse=True)
    return (attempt.describe() for attempt in near)


class _Attempt:
    """A pattern laid over the graph, with its last node on `anchor`."""

    def __init__(self, rewriter: Rewriter, anchor: fx.Node, noops: Collection[fx.Node]) -> None:
        self._rewriter, self._anchor = rewriter, anchor
        first, *others = rewriter.roots
        self.agreeing = _agreeing(first, anchor, noops)
        self.ops = _ops(rewriter.outline)
        self._places: list[fx.Node | None] = [anchor]
        for root in others:
            nearby = candidates(root, anchor, Match(None)) if first.target == anchor.target else ()
            free = (node for node in nearby if node not in self.agreeing.values())
            place = max(free, key=lambda node: len(_agreeing(root, node, noops)), default=None)
            self._places.append(place)
            self.agreeing |= _agreeing(root, place, noops) if place else {}

    def describe(self) -> NearMiss:
        reason, node = self._refusal()
        frame = model_frame(node) or model_frame(self._anchor)
        spot = Spot(node if node.op == "call_function" else self._anchor, list(self.agreeing.values()))
        return NearMiss(reason, frame.place if frame else None, len(self.agreeing), len(self.ops), [spot])

    def _refusal(self) -> Refusal:
        rewriter, anchor = self._rewriter, self._anchor
        if outline := next(find_matches(rewriter.roots, anchor, rewriter.scalars), None):
            plan = rewriter.plan(anchor, outline)
            late = Refusal("it matches only since the pass's own rewrites, and a pass runs once", anchor)
            return plan if isinstance(plan, Refusal) else late
        match = Match(rewriter.scalars)
        for root, place in zip(rewriter.roots, self._places, strict=True):
            if place is None:
                return Refusal(f"the pattern's {op_label(root)} is not found shortly before it", anchor)
            if not match.pair(root, place):
                break
        return mismatch(match, anchor)


def _share(attempt: _Attempt) -> float:
    """Views do not count, or any product of two slices would come near a gate."""
    counted = [op for op in attempt.ops if not needs_no_code(op)] or attempt.ops
    return sum(op in attempt.agreeing for op in counted) / len(counted)


def _ops(pattern: fx.Graph) -> list[fx.Node]:
    return [node for node in pattern.nodes if node.op == "call_function" and not is_size(node)]


def _agreeing(root: fx.Node, place: fx.Node, noops: Collection[fx.Node]) -> dict[fx.Node, fx.Node]:
    """The nodes under `root` that meet the same op under `place`. Unlike a match, it goes on past a miss."""
    agreeing: dict[fx.Node, fx.Node] = {}
    seen = set()
    pending = [(root, place)]
    while pending:
        wanted, found = pending.pop()
        while found in noops:
            found = found.all_input_nodes[0]
        if wanted.op == "call_function" and not is_size(wanted) and (wanted, found) not in seen:
            seen.add((wanted, found))
            if wanted.target == found.target:
                agreeing[wanted] = found
            pending += zip(wanted.all_input_nodes, found.all_input_nodes, strict=False)
    return agreeing
