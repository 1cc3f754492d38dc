"""Writes a raised program as the stages of a recipe. Layers that do the same share one body."""

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from model_executor.models.importer import raised
from model_executor.models.importer.origins import Node, Refusal, origin_of
from model_executor.models.importer.program import bare, has_rows, shape_of, size_of
from model_executor.models.recipe.data import Body, Json, Stage, Statement, encode


class Writer:
    def __init__(self, token_ids: Node, positions: Node) -> None:
        self.bodies: list[Body] = []
        self.constants: dict[str, Tensor] = {}
        self.tables: list[Stage] = []
        self._inputs = {token_ids: "token_ids", positions: "positions"}
        self._table_numbers: dict[Node, int] = {}
        # The number of each cache, by the keys and values that it holds, or by its recurrence.
        self._caches: dict[tuple[Node, ...], int] = {}
        self.weights: set[str] = set()
        # As a recipe has them.
        self.layer_starts: list[int] = []
        self.row_shapes: list[list[int] | None] = []

    def stages(self, result: Node) -> list[Stage]:
        """One for each layer, and for the ops between two of them."""
        nodes = self._needed([result], self._inputs)
        groups = [list(group) for _, group in itertools.groupby(nodes, lambda node: origin_of(node).stage)]
        home = {node: index for index, group in enumerate(groups) for node in group}
        shared = {
            each
            for node in nodes
            for each in self._operands(node)
            if home.get(each, home[node]) != home[node]
        }
        slots: dict[Node, int] = {}
        stages = []
        for group in groups:
            outputs = [node for node in group if node in shared or node is result]
            # The latest comes first, which in a layer is the hidden state.
            inputs = sorted(
                {each for node in group for each in self._operands(node) if each in slots}, reverse=True
            )
            stages.append(
                self.stage(group, inputs, outputs)._replace(inputs=[slots[each] for each in inputs])
            )
            slots.update(zip(outputs, itertools.count(len(slots))))
        origins = [origin_of(group[0]).stage for group in groups]
        self.layer_starts = sorted(origins.index(each) for each in set(origins) if each % 2)
        self.row_shapes = [list(shape_of(node)) if _is_float(node) else None for node in slots]
        return stages

    def function(self, start: Node, end: Node) -> Stage:
        return self.stage(self._needed([end], {start: ""}), [start], [end])

    def stage(self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Stage:
        names: dict[Node, Any] = {**self._inputs, **{node: index for index, node in enumerate(inputs)}}
        statements: list[Statement] = []
        parts: list[Json] = []
        files = Counter(origin_of(node).file for node in nodes)
        file = files.most_common(1)[0][0]

        def state(line: int, op: str, args: Any, kwargs: Any) -> int:
            args, kwargs = fx.map_arg((args, kwargs), refer)
            statements.append(
                Statement(op, encode(args), {key: encode(value) for key, value in kwargs.items()}, line)
            )
            return len(inputs) + len(statements) - 1

        def refer(node: Node) -> Json:
            if node not in names:  # Each stage has its own copy of whatever is static.
                write(node)
            return {"value": names[node]}

        def part(description: Json, *args: Any) -> tuple[str, Any, Any]:
            args = fx.map_arg(args, refer)
            parts.append(description)
            return "part", (len(parts) - 1, *args), {}

        def write(node: Node) -> None:
            origin = origin_of(node)
            line = origin.line if origin.file == file else 0
            names[node] = state(
                line, *self._translate(node, part, lambda call: {"value": state(line, *call)})
            )

        for node in nodes:
            write(node)
        body = Body(len(inputs), statements, [names[node] for node in outputs], file)
        if body not in self.bodies:
            self.bodies.append(body)
        return Stage(self.bodies.index(body), [], parts)

    def linear(self, node: Node) -> Json:
        _, weights, biases, transposed = node.args
        layout = {key: node.meta[key] for key in ("parts", "balanced_parts") if key in node.meta}
        return {
            "kind": "linear",
            "weights": self._names(weights),
            "biases": self._names(biases),
            "transposed": transposed,
            **layout,
        }

    def _names(self, weights: Sequence[Node]) -> list[str]:
        names = [str(weight.args[0]) for weight in weights]
        self.weights.update(names)
        return names

    def _needed(self, ends: Sequence[Node], given: Mapping[Node, str]) -> list[Node]:
        """The values with rows that are computed in a step, in program order."""
        found, pending = set(), list(ends)
        while pending:
            if (node := pending.pop()) not in found and node not in given and node not in self._inputs:
                found.add(node)
                pending += self._operands(node)
        return sorted(found)

    def _operands(self, node: Node) -> list[Node]:
        """A rotation's table is made at start-up, and keys that are cached already are not needed again."""
        reads_one = node.target is raised.rotary or (
            node.target is raised.attention and node.meta.get("shares")
        )
        return [node.args[0]] if reads_one else [each for each in node.all_input_nodes if has_rows(each)]

    def _translate(self, node: Node, part: Any, value: Any) -> tuple[str, Any, Any]:
        target, args = node.target, node.args

        def vector(weight: Node | None, offset: float = 0.0) -> Json | None:
            return weight and value(
                part({"kind": "weight", "name": self._names([weight])[0], "offset": offset})
            )

        if "constant" in node.meta:
            return part(self._constant(node.meta["constant"]))
        if target is raised.weight:
            return part({"kind": "weight", "name": self._names([node])[0], "offset": 0.0})
        if target is raised.linear:
            return part(self.linear(node), args[0])
        if target is raised.routed_linear:
            if args[2].target is not raised.weight:
                raise Refusal("runs experts whose weights are computed", node)
            return part(
                {"kind": "experts", "name": self._names([args[2]])[0], "transposed": args[3]}, *args[:2]
            )
        if target is raised.embedding and args[1].target is raised.weight:
            return part({"kind": "embedding", "name": self._names([args[1]])[0]}, args[0])
        if target is raised.image_rows:
            return part({"kind": "images", "level": args[1]}, args[0])
        if target is raised.rms_norm:
            x, scale, eps, offset = args
            ones = torch.ones(shape_of(x)[-1])
            return "rms_norm", (x, vector(scale, offset) or value(part(self._constant(ones))), eps), {}
        if target is raised.layer_norm:
            x, scale, bias, eps, offset = args
            return "layer_norm", (x, vector(scale, offset), vector(bias), eps), {}
        if target is raised.rotary:
            if args[1] not in self._table_numbers:
                self._table_numbers[args[1]] = len(self.tables)
                self.tables.append(self.stage(self._needed([args[1]], {}), [], [args[1]]))
            rotary = {
                "kind": "rotary",
                "table": self._table_numbers[args[1]],
                "interleaved": args[2],
                "offset": args[3],
            }
            return part(rotary, args[0], {"value": "positions"})
        if target is raised.attention:
            return self._attention(node, part, value)
        if target is raised.spread:  # Only an input whose values are read can give the compiler its size.
            return "spread", (args[0], {"value": "token_ids"}), {}
        if target is raised.latent_attention:
            return self._latent_attention(node, part)
        if target in (raised.conv, raised.scan):
            return self._recurrence(node, part)
        name = (
            "getitem"
            if target is operator.getitem
            else str(target)
            if hasattr(target, "tags")
            else target.__name__
        )
        return name, args, node.kwargs

    def _attention(self, node: Node, part: Any, value: Any) -> tuple[str, Any, Any]:
        query, key, values, sinks, scoring = node.args
        if scoring.two_sided:
            options = {"kind": "encoder_attention", "scale": scoring.scale, "window": scoring.window}
            return part(options, query, key, values, sinks)
        description = {
            "kind": "attention",
            "cache": self._caches.setdefault((bare(key), bare(values)), len(self._caches)),
            "writes": not node.meta.get("shares"),
            "heads": [
                scoring.heads,
                *shape_of(key),
                scoring.scale,
                scoring.window,
                scoring.softcap,
                scoring.chunk,
                shape_of(values)[1],
            ],
            "needs": [name for name, given in (("sinks", sinks), ("ALiBi", scoring.slopes)) if given],
        }
        slopes = value(part(self._constant(torch.tensor(scoring.slopes)))) if scoring.slopes else None
        return part(
            description, query, *((None, None) if node.meta.get("shares") else (key, values)), sinks, slopes
        )

    def _latent_attention(self, node: Node, part: Any) -> tuple[str, Any, Any]:
        query, shared, latent, weight, scoring = node.args
        options = scoring.scale, scoring.window, scoring.softcap, scoring.chunk
        description = {
            "kind": "latent",
            "cache": self._caches.setdefault((node,), len(self._caches)),
            "name": self._names([weight])[0],
            "heads": [scoring.heads, 1, size_of(shared), *options, size_of(latent)],
            "key_size": shape_of(query)[1] - size_of(shared),
            "needs": ["a latent cache"],
        }
        return part(description, query, shared, latent)

    def _recurrence(self, node: Node, part: Any) -> tuple[str, Any, Any]:
        description = {
            "kind": node.target.__name__,
            "cache": self._caches.setdefault((node,), len(self._caches)),
        }
        if node.target is raised.scan:
            *operands, scale, normalize = node.args
            (heads, value_size), key_size = shape_of(node), shape_of(operands[1])[1]
            return part(
                description
                | {"state": [heads, key_size, value_size], "scale": scale, "normalize": normalize},
                *operands,
            )
        x, weight, bias, activation, dilation = node.args
        if (weight := bare(weight)).target is not raised.weight or shape_of(weight)[0] != shape_of(x)[0]:
            raise Refusal("has taps that are computed", node)
        (name,) = self._names([weight])
        return part(description | {"name": name, "activation": activation, "dilation": dilation}, x, bias)

    def _constant(self, tensor: Tensor) -> Json:
        if tensor.is_floating_point() and tensor.isnan().any():
            raise Refusal("it has a buffer that neither a checkpoint nor its own _init_weights fills")
        same = (
            name
            for name, other in self.constants.items()
            if other.dtype == tensor.dtype and torch.equal(other, tensor)
        )
        name = next(same, str(len(self.constants)))
        self.constants.setdefault(name, tensor.clone(memory_format=torch.contiguous_format))
        return {"kind": "constant", "name": name}


def _is_float(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()
