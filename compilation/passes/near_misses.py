"""Says why a pattern did not match where it nearly did. Only a dump runs this."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import fx

from compilation.descriptions import model_frame, op_label
from compilation.passes.base import PassContext
from compilation.passes.matching import Match, candidates, find_matches, is_size
from compilation.passes.noops import is_noop
from compilation.passes.pattern import PatternPass, Refusal, Rewriter, mismatch

# The share of a pattern's ops that must be in place for a miss to count as near.
_NEAR = 0.6
_MOST_REPORTED = 6


@dataclass(frozen=True)
class NearMiss:
    reason: str
    # The model's file and line, if the graph has them.
    place: str | None = None
    agreeing_ops: int = 0
    pattern_ops: int = 0
    # Of places that miss in this way, since layers repeat; 0 if the reason is about no place.
    count: int = 0


def find_near_misses(
    graph_pass: PatternPass, graph: fx.Graph, context: PassContext, matches: int
) -> list[NearMiss]:
    """In the graph as the pass left it, nearest first. With no matches, the nearest counts however far."""
    rewriters = [Rewriter(each, context) for each in graph_pass.patterns(context) if each.may_occur(graph)]
    if not rewriters:
        return [NearMiss("it has no pattern for these settings")]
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
    counts = Counter(attempt.describe() for attempt in near)
    return [NearMiss(*miss, count) for miss, count in counts.items()][:_MOST_REPORTED]


class _Attempt:
    """A pattern laid over the graph, with its last node on `anchor`."""

    def __init__(self, rewriter: Rewriter, anchor: fx.Node, noops: Collection[fx.Node]) -> None:
        self._rewriter, self._anchor = rewriter, anchor
        first, *others = rewriter.roots
        self.agreeing = _agreeing(first, anchor, noops)
        self.total = len(_ops(rewriter.outline))
        self._places: list[fx.Node | None] = [anchor]
        for root in others:
            nearby = candidates(root, anchor, Match(None)) if first.target == anchor.target else ()
            free = (node for node in nearby if node not in self.agreeing.values())
            place = max(free, key=lambda node: len(_agreeing(root, node, noops)), default=None)
            self._places.append(place)
            self.agreeing |= _agreeing(root, place, noops) if place else {}

    def describe(self) -> tuple[str, str | None, int, int]:
        reason, node = self._refusal()
        frame = model_frame(node) or model_frame(self._anchor)
        return reason, frame.place if frame else None, len(self.agreeing), self.total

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
    return len(attempt.agreeing) / attempt.total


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
