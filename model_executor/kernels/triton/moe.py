# mypy: allow-untyped-defs
"""A mixture of experts: one kernel routes, and one grouped matmul runs twice.

A choice is one of a token's `top_k` experts, numbered token * top_k + rank. Routing appends each choice to
its expert's list. The order of a list varies from run to run, but no row's result depends on it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.activation import activate
from model_executor.kernels.triton.layout import ceil_div, next_power_of_2


class Routing(NamedTuple):
    counts: Tensor
    # A column for each expert.
    lists: Tensor
    choice_weights: Tensor | None
    tokens: int
    choices: int

    def count_row_tiles(self, rows: int) -> int:
        """Enough for the most scattered routing."""
        return min(self.choices, self.choices // rows + len(self.counts))

    def arguments(self, x: Tensor) -> dict[str, Any]:
        """Those of a grouped matmul over x, which has a row for each token or for each choice."""
        return {
            "counts": self.counts,
            "lists": self.lists,
            "choice_weights": self.choice_weights,
            "row_stride": x.stride(0),
            "EXPERTS": len(self.counts),
            "TILE_EXPERTS": next_power_of_2(len(self.counts)),
            "CHOICES_PER_ROW": self.choices // len(x),
        }


@triton.jit
def _route_kernel(
    router_logits,
    counts,
    lists,
    choice_weights,
    token_stride,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
):
    token = tl.program_id(0)
    experts = tl.arange(0, TILE_EXPERTS)
    exists = experts < EXPERTS
    source = router_logits + token.to(tl.int64) * token_stride + experts
    logits = tl.load(source, exists, float("-inf")).to(tl.float32)
    # Even NaN gets a finite key, so that a padding row too picks TOP_K different experts that exist.
    keys = tl.where(exists, tl.where(logits > -3e38, logits, -3e38), float("-inf"))
    shares = tl.exp(logits - tl.max(keys))
    ranks = tl.full([TILE_EXPERTS], TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = experts == tl.argmax(keys, 0)
        ranks = tl.where(best, rank, ranks)
        keys = tl.where(best, float("-inf"), keys)
    chosen = ranks < TOP_K
    total = tl.sum(tl.where(chosen, shares, 0.0) if RENORMALIZE else shares)
    choices = token * TOP_K + ranks
    tl.store(choice_weights + choices, shares / total, chosen)
    places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(lists + places * EXPERTS + experts, choices, chosen)


@triton.jit
def find_choices(tile, counts, lists, EXPERTS: tl.constexpr, TILE_EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its choices, and which of those exist. A tile that is spare gets no real expert."""
    experts = tl.arange(0, TILE_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    listed = places < tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, tl.load(lists + places * EXPERTS + expert, listed, 0).to(tl.int64), listed


@triton.jit
def _expert_matmul_kernel(
    x,
    weights,
    out,
    counts,
    lists,
    choice_weights,
    row_stride,
    EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Writes a row for each choice. An ACTIVATION gates it; else any `choice_weights` scale it."""
    GATED: tl.constexpr = ACTIVATION is not None
    # Neighbouring programs share their rows and their expert, which then stay in the L2 cache.
    tile = tl.program_id(0) // tl.cdiv(WIDTH, TILE)
    features = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)
    expert, choices, listed = find_choices(tile, counts, lists, EXPERTS, TILE_EXPERTS, TILE)
    if expert >= EXPERTS:
        return

    steps = tl.arange(0, TILE)
    rows = x + (choices // CHOICES_PER_ROW)[:, None] * row_stride + steps[None, :]
    matrix = weights + expert.to(tl.int64) * ((2 if GATED else 1) * WIDTH * DEPTH)
    columns = matrix + features[None, :] * DEPTH + steps[:, None]
    inside = features[None, :] < WIDTH
    sums, up_sums = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, DEPTH, TILE):
        left = steps < DEPTH - start
        inputs = tl.load(rows + start, listed[:, None] & left[None, :], 0.0)
        block = tl.load(columns + start, left[:, None] & inside, 0.0)
        sums = tl.dot(inputs, block, sums, input_precision="ieee")
        if GATED:
            block = tl.load(columns + WIDTH * DEPTH + start, left[:, None] & inside, 0.0)
            up_sums = tl.dot(inputs, block, up_sums, input_precision="ieee")
    if GATED:
        sums = activate(sums, ACTIVATION) * up_sums
    elif choice_weights is not None:
        sums *= tl.load(choice_weights + choices, listed, 0.0)[:, None]
    tl.store(out + choices[:, None] * WIDTH + features[None, :], sums, listed[:, None] & inside)


def route(router_logits: Tensor, top_k: int, renormalize: bool) -> Routing:
    tokens, experts = router_logits.shape
    counts = router_logits.new_zeros(experts, dtype=torch.int32)
    lists = counts.new_empty(tokens, experts)
    choice_weights = counts.new_empty(tokens * top_k, dtype=torch.float32)
    _route_kernel[(tokens,)](
        router_logits,
        counts,
        lists,
        choice_weights,
        router_logits.stride(0),
        EXPERTS=experts,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        TILE_EXPERTS=next_power_of_2(experts),
        num_warps=1,
    )
    return Routing(counts, lists, choice_weights, tokens, tokens * top_k)


def grouped_matmul(x: Tensor, routing: Routing, weights: Tensor, activation: str | None = None) -> Tensor:
    if weights.dim() != 3 or not weights.is_contiguous():
        raise ValueError("the Triton kernels need contiguous [experts, outputs, inputs] weights")
    # One tile for every batch: tensor cores multiply 64 rows in less time than the weights take to arrive.
    tile = 32 if x.dtype == torch.float32 else 64
    width = weights.shape[1] // (2 if activation else 1)
    out = x.new_empty(routing.choices, width)
    _expert_matmul_kernel[(routing.count_row_tiles(tile) * ceil_div(width, tile),)](
        x,
        weights,
        out,
        DEPTH=x.shape[1],
        WIDTH=width,
        ACTIVATION=activation,
        TILE=tile,
        **routing.arguments(x),
    )
    return out


@register_kernel("mixture_of_experts", "triton")
def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    renormalize: bool,
    activation: str,
) -> Tensor:
    routing = route(router_logits, top_k, renormalize)
    activated = grouped_matmul(x, routing, gate_up, activation)
    return grouped_matmul(activated, routing, down).view(len(x), top_k, -1).sum(1)
