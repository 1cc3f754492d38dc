# mypy: allow-untyped-defs
"""A mixture of experts: one kernel routes, and one grouped matmul runs twice.

A choice is one of a token's `top_k` experts, numbered token * top_k + rank. Routing appends each choice to
its expert's list. The order of a list varies from run to run, but no row's result depends on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.activation import activate
from model_executor.kernels.triton.layout import ceil_div, next_power_of_2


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
    TOP_K: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    SILU: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Writes a row for each choice. GATED reads the token's row; else it reads and weights the choice's."""
    # Neighbouring programs share their rows and their expert, which then stay in the L2 cache.
    tile = tl.program_id(0) // tl.cdiv(WIDTH, TILE)
    features = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)
    expert, choices, listed = find_choices(tile, counts, lists, EXPERTS, TILE_EXPERTS, TILE)
    if expert >= EXPERTS:
        return

    steps = tl.arange(0, TILE)
    rows = x + (choices // TOP_K if GATED else choices)[:, None] * row_stride + steps[None, :]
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
        sums = activate(sums, SILU) * up_sums
    else:
        sums *= tl.load(choice_weights + choices, listed, 0.0)[:, None]
    tl.store(out + choices[:, None] * WIDTH + features[None, :], sums, listed[:, None] & inside)


def route(router_logits: Tensor, top_k: int, renormalize: bool) -> tuple[tuple[Tensor, ...], dict[str, int]]:
    """The counts, lists and choice weights, and the constants of a kernel that reads them."""
    tokens, experts = router_logits.shape
    routing = (
        router_logits.new_zeros(experts, dtype=torch.int32),
        router_logits.new_empty(tokens, experts, dtype=torch.int32),
        router_logits.new_empty(tokens * top_k, dtype=torch.float32),
    )
    constants = {"EXPERTS": experts, "TOP_K": top_k, "TILE_EXPERTS": next_power_of_2(experts)}
    _route_kernel[(tokens,)](
        router_logits, *routing, router_logits.stride(0), RENORMALIZE=renormalize, num_warps=1, **constants
    )
    return routing, constants


def count_row_tiles(choices: int, experts: int, rows: int) -> int:
    """Enough for the most scattered routing."""
    return min(choices, choices // rows + experts)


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
    if down.dim() != 3 or not (gate_up.is_contiguous() and down.is_contiguous()):
        raise ValueError("the Triton kernels need contiguous [experts, outputs, inputs] weights")
    tokens, (experts, hidden, _) = x.shape[0], down.shape
    choices = tokens * top_k
    routing, shared = route(router_logits, top_k, renormalize)
    # One tile for every batch: tensor cores multiply 64 rows in less time than the weights take to arrive.
    tile = 32 if x.dtype == torch.float32 else 64
    row_tiles = count_row_tiles(choices, experts, tile)

    def multiply(rows: Tensor, weights: Tensor, gated: bool) -> Tensor:
        width = weights.shape[1] // (2 if gated else 1)
        out = rows.new_empty(choices, width)
        _expert_matmul_kernel[(row_tiles * ceil_div(width, tile),)](
            rows,
            weights,
            out,
            *routing,
            rows.stride(0),
            DEPTH=rows.shape[1],
            WIDTH=width,
            GATED=gated,
            SILU=activation == "silu",
            TILE=tile,
            **shared,
        )
        return out

    results = multiply(multiply(x, gate_up, gated=True), down, gated=False)
    return results.view(tokens, top_k, hidden).sum(1)
