"""The last rewrites, which give a program the forms that the fusion passes and the kernels look for."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.models.importer import raised
from model_executor.models.importer.origins import Node, Refusal
from model_executor.models.importer.program import (
    RESHAPE,
    SLICE,
    Program,
    Reads,
    ancestors,
    bare,
    evaluate,
    has_rows,
    reads,
    shape_of,
    size_of,
)
from model_executor.models.recipe.data import Split

aten = torch.ops.aten


def tidy_attention(program: Program) -> None:
    """Keys and values are cached once, however many heads or layers read them."""
    cached = set()
    for site in program.calls(raised.attention):
        query, key, value, *rest = site.args
        parts = [_before_repeating(part) for part in (key, value)]
        if None not in parts and size_of(key) // size_of(parts[0]) == size_of(value) // size_of(parts[1]):
            with program.before(site):
                sizes = [shape_of(part)[1] for part in (key, value)]
                key, value = (
                    program.reshape(x, [size_of(x) // size, size])
                    for x, size in zip(parts, sizes, strict=True)
                )
            site.args = (query, key, value, *rest)
        site.meta["shares"] = (bare(key), bare(value)) in cached and not rest[-1].two_sided
        cached.add((bare(key), bare(value)))
    for node in program.calls(RESHAPE):
        _cut_after_unflattening(program, node)
    program.prune()


def _before_repeating(heads: Node) -> Node | None:
    source = bare(heads)
    if source.target is not aten.expand.default or not has_rows(source) or len(shape_of(source)) < 2:
        return None
    *groups, _, dim = shape_of(source)
    return (
        source.args[0]
        if shape_of(source.args[0]) == (*groups, 1, dim) and dim == shape_of(heads)[1]
        else None
    )


def _cut_after_unflattening(program: Program, heads: Node) -> None:
    """To reshape a strided part would cost another compile for steps of one token."""
    part = heads.args[0]
    if part.target is SLICE and has_rows(part) and len(shape_of(part)) == 1 and len(shape_of(heads)) == 2:
        (count, dim), whole = shape_of(heads), part.args[0]
        start, _, step = slice(*part.args[2:]).indices(size_of(whole))
        if step == 1 and start % dim == size_of(whole) % dim == 0:
            with program.before(heads):
                unflattened = program.reshape(whole, [size_of(whole) // dim, dim])
                program.replace(
                    heads, program.emit(SLICE, unflattened, 1, start // dim, start // dim + count)
                )


def sum_over_ranks(program: Program, splits: Mapping[str, Split]) -> None:
    """After each layer whose inputs are divided."""
    for weight in program.calls(raised.weight):
        split = splits.get(str(weight.args[0]))
        if split is not None and len(shape_of(weight)) > 1:
            for user in list(weight.users):
                if user.target is raised.latent_attention and split == (0, 1):
                    continue
                if user.target not in (raised.linear, raised.routed_linear) or user.args[3]:
                    raise Refusal(
                        "uses a weight that is divided among ranks in a way that we cannot follow", user
                    )
                if split.dim == len(shape_of(weight)) - 1:
                    with program.before(user.next):
                        total = program.emit(raised.all_reduce, user)
                    total.meta["origin"] = user.meta["origin"]
                    user.replace_all_uses_with(total, lambda reader, total=total: reader is not total)


def positions_in_tables(program: Program, context: int) -> int:
    """How many positions the tables that they index have room for."""
    for node in program.calls(raised.embedding):
        index, table = node.args
        if reads(index) == Reads.ROWS | Reads.POSITIONS:
            rows = evaluate(index, {program.positions: torch.arange(context)}).reshape(context, -1)
            context = int((rows < shape_of(table)[0]).all(1).int().cumprod(0).sum())
    return context


class Head(NamedTuple):
    hidden: Node
    projection: Node
    softcap: float
    # Whether more follows the projection than a scale and a softcap.
    has_tail: bool


def find_head(program: Program) -> Head:
    """A scale moves before the projection, where it is compiled."""
    tail = ancestors([program.result], lambda node: node.target is raised.linear)
    rows = [node for node in tail if has_rows(node)]
    projection = rows[0]
    if projection.target is not raised.linear or any(
        node.target in (raised.linear, *raised.MIXERS) for node in rows[1:]
    ):
        raise Refusal("gives logits that do not come from one linear layer", program.result)
    if size_of(projection) != size_of(program.result):
        raise Refusal("gives other logits than its last linear layer has features", program.result)
    hidden = projection.args[0]
    elementwise = all(
        node.target is RESHAPE or torch.Tag.pointwise in getattr(node.target, "tags", ()) for node in rows[1:]
    )
    if not elementwise or any(
        node.target is raised.weight or (not has_rows(node) and size_of(node) > 1) for node in tail
    ):
        return Head(hidden, projection, 0.0, True)

    def after(logits: Tensor) -> Tensor:
        return evaluate(
            program.result, {projection: logits.double()[:, None].expand(-1, size_of(projection))}
        )[:, 0]

    scale, limit = (after(torch.tensor([2.0**-20, 2.0**40])) * torch.tensor([2.0**20, 1])).tolist()
    cap, logits = limit if 0 < limit < scale * 2.0**30 else 0.0, torch.linspace(-300, 300, 41).double()
    expected = (logits * scale / cap).tanh() * cap if cap else logits * scale
    is_scaled = abs(scale - 1) > 1e-9
    if not torch.allclose(after(logits), expected, rtol=1e-7) or (is_scaled and projection.args[2]):
        return Head(hidden, projection, 0.0, True)
    with program.before(projection):
        return Head(
            program.emit(aten.mul.Tensor, hidden, scale) if is_scaled else hidden, projection, cap, False
        )
