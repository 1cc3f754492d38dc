"""What a dump keeps of mode 3: the pieces around each pass and their code, as files and as JSON."""

import linecache
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from compilation.code_links import link_nodes
from compilation.descriptions import (
    Frame,
    describe_call,
    describe_value,
    frames,
    fused_work,
    model_frame,
    op_label,
)
from compilation.dump import Dump
from compilation.lineage import Lineage, needs_no_code
from compilation.passes import GraphPass, PassContext
from compilation.passes.near_misses import NearMiss, find_near_misses
from compilation.program import InputName
from compilation.splitting import Piece, SplitGraph, split_graph
from compilation.tracing import Lowered

RECORD = "stages"
_LINES_AROUND = 7


class Stages:
    """Passes run on the whole graph, so each stage is a split of it that is made only to be shown."""

    def __init__(
        self, dump: Dump, lowered: Lowered, splitting_ops: Collection[str], shown_names: Mapping[Any, str]
    ) -> None:
        self._dump, self._module, self._splitting_ops = dump, lowered.module, splitting_ops
        self._dims = {str(symbol): dim.name for symbol, dim in lowered.sizes.dims.items()}
        placeholders = self._module.graph.find_nodes(op="placeholder")
        self._input_names = {
            node: (kind, key if kind == "size" else shown_names.get(key, key))
            for node, (kind, key) in zip(placeholders, lowered.inputs, strict=True)
        }
        self._stages: list[dict[str, Any]] = []
        self._code: list[dict[str, Any]] = []
        self._excerpts: dict[str, dict[str, Any]] = {}
        # Of the latest stage: each node's call, its piece and its name there, and each piece's text.
        self._ops: dict[fx.Node, str] = {}
        self._homes: dict[fx.Node, tuple[int, str]] = {}
        self._texts: list[str] = []
        # For each stage, the nodes in the record with those of the whole graph that they show.
        self._drawn: list[list[tuple[fx.Node, dict[str, Any]]]] = []
        self._lineage = Lineage(self._module.graph)
        dump.graph("aten_graph", self._module)
        self._add_stage()

    def after_pass(self, graph_pass: GraphPass, matches: int, context: PassContext) -> None:
        name, before = graph_pass.name, self._texts
        self._lineage.after_pass()
        stage = self._add_stage()
        misses = find_near_misses(graph_pass, self._module.graph, context, matches)
        stage.update(name=name, matches=matches, near_misses=[self._describe_miss(miss) for miss in misses])
        for index, (piece, text) in enumerate(zip(stage["pieces"], self._texts, strict=True)):
            piece["changed"] = text != before[piece["parent"]]
            if not piece["is_split_op"]:
                self._dump.text(f"piece_{index}_before_{name}", before[piece["parent"]])
                self._dump.text(f"piece_{index}_after_{name}", text)

    def add_split(self, split: SplitGraph, inputs: Sequence[InputName]) -> None:
        lines = [f"v{number} = {kind}[{key!r}]" for number, (kind, key) in enumerate(inputs)]
        for piece, arguments, results in split.calls:
            assigned = "".join(f"v{number}, " for number in results)
            call = f"piece_{piece}({', '.join(f'v{number}' for number in arguments)})"
            lines.append(f"{assigned}= {call}" if assigned else call)
        self._dump.text("split_graph", "\n".join([*lines, f"output = v{split.output}\n"]))
        for index, final in enumerate(split.pieces):
            self._dump.text(f"piece_{index}", _text(final))

    def add_code(
        self,
        index: int,
        piece: Piece,
        low: int,
        high: int,
        source: str,
        cpp_comments: Mapping[str, str],
        writer: str = "inductor",
    ) -> None:
        self._dump.text(f"piece_{index}_tokens_{low}_to_{high}_{writer}", source)
        links = link_nodes(piece.graph, source, cpp_comments)
        kernels = {name: [kernel._asdict() for kernel in found] for name, found in links.items()}
        self._code.append({"piece": index, "low": low, "high": high, "source": source, "kernels": kernels})

    def finish(self) -> None:
        doers = self._lineage.doers()
        for origin, drawn in (each for stage in self._drawn for each in stage):
            # As pairs of a final piece and a node of it.
            drawn["done_by"] = [self._homes[node] for node in doers.get(origin, ()) if node in self._homes]
        self._dump.data(RECORD, {"stages": self._stages, "code": self._code, "excerpts": self._excerpts})

    def _add_stage(self) -> dict[str, Any]:
        graph = self._module.graph
        # A pass may keep a node and change only its arguments.
        ops = {node: describe_call(node) for node in graph.nodes}
        for origin, drawn in self._drawn[-1] if self._drawn else ():
            drawn["removed"] = ops.get(origin) != self._ops[origin]
        self._drawn.append([])
        split = split_graph(graph, self._splitting_ops)
        calls = [call.piece for call in split.calls]
        pieces = []
        for index, piece in enumerate(split.pieces):
            segment = split.segments[calls.index(index)]
            earlier = Counter(self._homes[node][0] for node in segment if node in self._homes)
            pieces.append(
                {
                    "is_split_op": piece.is_split_op,
                    # The piece of the stage before that it shares most with: a pass may move the cuts.
                    "parent": max(earlier, key=earlier.__getitem__, default=min(index, len(self._texts) - 1)),
                    "nodes": [self._describe(node) for node in piece.graph.nodes],
                }
            )
        self._ops, self._texts = ops, [_text(piece) for piece in split.pieces]
        self._homes = _homes(split)
        self._stages.append({"calls": calls, "pieces": pieces})
        return self._stages[-1]

    def _describe(self, node: fx.Node) -> dict[str, Any]:
        value = describe_value(node.meta["val"]) if node.meta.get("val") is not None else ""
        drawn: dict[str, Any] = {
            "name": node.name,
            "kind": node.op,
            "inputs": [source.name for source in node.all_input_nodes],
            "value": re.sub(r"\w+", lambda word: self._dims.get(word[0], word[0]), value),
        }
        origin: Any = node.meta.get("origin")
        if node.op != "call_function":
            kind, key = self._input_names.get(origin, ("", "output" if origin is None else "earlier value"))
            return {**drawn, "op": f"{kind} {key}" if isinstance(key, int) else key, "role": kind}
        frame = model_frame(node)
        drawn.update(
            op=op_label(node),
            fused=fused_work(node.target, node.args, node.kwargs),
            call=describe_call(node),
            place=frame and frame.place,
            stack=[self._excerpt(frame) for frame in frames(node)],
            added=bool(self._ops) and self._ops.get(origin) != describe_call(origin),
            removed=False,
            needs_code=not needs_no_code(node),
        )
        self._drawn[-1].append((origin, drawn))
        return drawn

    def _describe_miss(self, miss: NearMiss) -> dict[str, Any]:
        def homes(nodes: Iterable[fx.Node]) -> list[tuple[int, str]]:
            return list(dict.fromkeys(self._homes[node] for node in nodes if node in self._homes))

        return {
            **{name: getattr(miss, name) for name in ("reason", "place", "agreeing_ops", "pattern_ops")},
            "count": len(miss.spots),
            "culprits": homes(spot.culprit for spot in miss.spots),
            "others": homes(node for spot in miss.spots for node in spot.others),
        }

    def _excerpt(self, frame: Frame) -> str:
        first = max(1, frame.line - _LINES_AROUND)
        lines = linecache.getlines(frame.path)[first - 1 : frame.line + _LINES_AROUND]
        excerpt = {"function": frame.function, "line": frame.line, "first": first, "text": "".join(lines)}
        self._excerpts[frame.place] = excerpt
        return frame.place


def _homes(split: SplitGraph) -> dict[fx.Node, tuple[int, str]]:
    """A piece is drawn from its first call, and the nodes of its other calls follow in the same order."""
    names: dict[int, list[str]] = {}
    homes: dict[fx.Node, tuple[int, str]] = {}
    for call, segment in zip(split.calls, split.segments, strict=True):
        if call.piece not in names:
            copies = {node.meta.get("origin"): node.name for node in split.pieces[call.piece].graph.nodes}
            names[call.piece] = [copies[node] for node in segment]
        homes |= {node: (call.piece, name) for node, name in zip(segment, names[call.piece], strict=True)}
    return homes


def _text(piece: Piece) -> str:
    return piece.graph.python_code("self", verbose=True).src
