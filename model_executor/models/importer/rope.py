"""Recognizes the rotation of queries and keys by what it does to them."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from model_executor.models.importer import raised
from model_executor.models.importer.matmuls import LAYERS
from model_executor.models.importer.origins import Node
from model_executor.models.importer.program import (
    Program,
    Reads,
    ancestors,
    evaluate,
    readers,
    reads,
    shape_of,
    size_of,
)

aten = torch.ops.aten
_BY_POSITION = Reads.ROWS | Reads.POSITIONS
Rotate = Callable[[Tensor, Tensor], Tensor]


def raise_rotations(program: Program, context: int) -> None:
    tables: dict[bytes, Node] = {}
    positions = torch.tensor([1, 0, 2, 3, 7, 19, context // 3, context // 2, context - 1]).clamp(
        max=context - 1
    )
    for site in program.calls(raised.attention):
        for heads in site.args[:2]:
            path = ancestors(
                [heads],
                lambda node: node.target in (*LAYERS, raised.rotary) or Reads.TOKENS not in reads(node),
            )
            for end in reversed(path):
                start = _start_of(end, path)
                if start is not None and _raise(program, start, end, shape_of(heads)[-1], positions, tables):
                    break
    program.prune()
    for copy in program.calls(aten.clone.default):  # made for a view as complex numbers, which is now gone
        if all(reader.target is raised.rotary for reader in readers(copy)):
            program.replace(copy, copy.args[0])
    program.prune()


def _start_of(end: Node, path: list[Node]) -> Node | None:
    """The nearest value of which, with the positions, `end` is a function."""
    live, has_positions = {end}, False
    for node in reversed(path):
        if node in live:
            if (
                has_positions
                and len(live) == 1
                and node.meta["val"].dtype == torch.float32
                and size_of(node) == size_of(end)
            ):
                return node
            if node.target in (*LAYERS, raised.rotary) or not isinstance(node.meta["val"], Tensor):
                return None
            others = [reads(each) for each in node.all_input_nodes if Reads.TOKENS not in reads(each)]
            if any(Reads.WEIGHTS in each for each in others):
                return None
            has_positions |= _BY_POSITION in others
            live = live - {node} | {each for each in node.all_input_nodes if Reads.TOKENS in reads(each)}
    return None


def _raise(
    program: Program,
    start: Node,
    end: Node,
    head_dim: int,
    positions: Tensor,
    tables: dict[bytes, Node],
) -> bool:
    if end.meta["val"].dtype != torch.float32:
        return False
    sizes = (head_dim, shape_of(end)[-1], math.prod(shape_of(end)[-2:]))
    dim = next(size for size in sizes if size_of(end) % size == 0 and size > 2) if max(sizes[1:]) > 2 else 0
    if not dim:
        return False
    shape = (size_of(end) // dim, dim)

    def rotate(x: Tensor, at: Tensor) -> Tensor:
        rows = x.expand(len(at), *shape).reshape(-1, *shape_of(start))
        return evaluate(end, {start: rows, program.positions: at}).reshape(-1, *shape)

    if (pairs := _pairs(rotate, dim)) is None:
        return False
    interleaved, offset, firsts, seconds = pairs
    # (1, 0) turns into (cos, sin).
    turned = rotate(torch.zeros(dim).index_fill_(0, firsts, 1), positions)[:, 0]
    cos_sin, x = (
        turned[:, torch.cat([firsts, seconds])],
        torch.randn(len(positions), *shape, generator=torch.Generator().manual_seed(0)),
    )
    if not torch.allclose(
        rotate(x, positions), raised.rotary(x, cos_sin, interleaved, offset), rtol=1e-5, atol=1e-5
    ):
        return False
    with program.before(end):
        if (key := cos_sin.numpy().tobytes()) not in tables or tables[key] > end:
            if (table := _table(program, start, end, positions, cos_sin)) is None:
                return False
            if key in tables:  # All rotations share the one that comes first.
                tables[key].replace_all_uses_with(table)
            tables[key] = table
        program.replace(
            end, program.emit(raised.rotary, program.reshape(start, shape), tables[key], interleaved, offset)
        )
    return True


def _pairs(rotate: Rotate, dim: int) -> tuple[bool, int, Tensor, Tensor] | None:
    """Whether neighbours turn together, the first feature that turns, and the two sides of every pair."""
    matrix = rotate(torch.eye(dim)[:, None], torch.ones(dim, dtype=torch.int64))[:, 0]
    turning = matrix.clone().fill_diagonal_(0).nonzero().tolist()
    if not turning:
        return None
    offset, distance = turning[0][0], turning[0][1] - turning[0][0]
    if distance == 1:
        firsts = torch.arange(offset, turning[-1][0], 2)
    else:
        firsts = torch.arange(offset, offset + distance) if distance > 0 else torch.arange(0)
    return (
        (distance == 1, offset, firsts, firsts + distance)
        if len(firsts) and firsts[-1] + distance < dim
        else None
    )


def _table(program: Program, start: Node, end: Node, positions: Tensor, cos_sin: Tensor) -> Node | None:
    """Picks the cosines and sines out of the model's own values, so that they are right at any position."""
    region = ancestors([end], lambda node: node is start or Reads.TOKENS not in reads(node))
    flat = []
    for node in (each for each in region if reads(each) == _BY_POSITION):
        real = program.emit(aten.view_as_real.default, node) if node.meta["val"].is_complex() else node
        flat.append(program.reshape(real, [size_of(real)]))
    negated = [program.emit(aten.neg.default, each) for each in flat]
    for candidates in (flat, [*itertools.chain(flat, negated)]):
        joined = program.emit(aten.cat.default, candidates, 1)
        matches = (evaluate(joined, {program.positions: positions})[:, None] == cos_sin[:, :, None]).all(0)
        if matches.any(1).all():
            return program.emit(
                aten.index_select.default, joined, 1, program.constant(matches.int().argmax(1))
            )
    return None
