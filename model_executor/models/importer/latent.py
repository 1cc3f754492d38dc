"""Recognizes attention whose keys and values are all made from one short vector, which can then be cached."""

import torch
from torch import Tensor

from model_executor.models.importer import raised
from model_executor.models.importer.origins import Node
from model_executor.models.importer.program import (
    RESHAPE,
    SLICE,
    Program,
    ancestors,
    evaluate,
    has_rows,
    shape_of,
    size_of,
)

aten = torch.ops.aten
# They only move elements, so numbering those shows all that they do.
_MOVES = (
    *(RESHAPE, SLICE, aten.cat.default, aten.clone.default, aten.expand.default, aten.permute.default),
    *(aten.repeat.default, aten.select.int, aten.slice_scatter.default),
)


def raise_latent_attention(program: Program) -> None:
    """Each head's key must be a part of one linear layer's output, and then features that all heads share.

    Its value must be the rest of its part of that output.
    """
    for site in program.calls(raised.attention):
        query, key, value, sinks, scoring = site.args
        (projection, *others), nodes = _sources(value), ancestors([key, value], _is_source)
        if others or sinks or projection.target is not raised.linear or shape_of(key)[0] != scoring.heads:
            continue
        latent, (weight, *_), biases, transposed = projection.args
        made_from_it = [node for node in nodes if projection in _sources(node)]
        has_other_readers = any(set(node.users) - {*made_from_it, site} for node in made_from_it)
        if biases or scoring.slopes or transposed or has_other_readers or size_of(projection) % scoring.heads:
            continue
        if (shared := _shared_features(projection, key, value, nodes)) is not None:
            with program.before(site):
                shared = program.reshape(shared, [size_of(shared)])
                program.replace(
                    site, program.emit(raised.latent_attention, query, shared, latent, weight, scoring)
                )
    program.prune()


def _is_source(node: Node) -> bool:
    return node.target not in _MOVES or not has_rows(node)


def _sources(end: Node) -> list[Node]:
    return [node for node in ancestors([end], _is_source) if _is_source(node)]


def _shared_features(projection: Node, key: Node, value: Node, nodes: list[Node]) -> Node | None:
    numbered: dict[Node, Tensor] = {}
    first = 0
    for source in filter(_is_source, nodes):
        numbered[source] = torch.arange(first, first := first + size_of(source)).view(1, *shape_of(source))
    if not all(map(has_rows, numbered)):
        return None
    keys, values = (evaluate(end, numbered)[0] for end in (key, value))
    by_head = numbered[projection].view(len(keys), -1)
    own = by_head.shape[1] - values.shape[1]
    if not 0 < own < keys.shape[1] or not torch.equal(by_head, torch.cat([keys[:, :own], values], 1)):
        return None
    for node in nodes:
        may_be_shared = size_of(node) == keys.shape[1] - own and projection not in _sources(node)
        if may_be_shared and (evaluate(node, numbered).flatten() == keys[:, own:]).all():
            return node
    return None
