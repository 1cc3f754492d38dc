# mypy: allow-untyped-defs
"""The `triton` overload of `encoder_attention`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.layout import ceil_div, count_processors, next_power_of_2

# A tile of keys and one of values fit shared memory twice over, so that loading overlaps with multiplying.
_TILE_BYTES = 16384


@triton.jit(do_not_specialize=["query_starts"])
def encoder_attention_kernel(
    query, query_tokens, query_heads, key, key_tokens, key_heads, value, value_tokens, value_heads,
    bias, query_starts, out, scale, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, REACH: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    start = tl.load(query_starts + sequence).to(tl.int64)
    length = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    features = tl.arange(0, WIDTH)[None, :]
    query += start * query_tokens + head * query_heads + features
    key += start * key_tokens + head // GROUP * key_heads + features
    value += start * value_tokens + head // GROUP * value_heads + features
    out += (start * HEADS + head) * SIZE + features
    for first in range(tl.program_id(2) * TILE, length, tl.num_programs(2) * TILE):
        rows = first + tl.arange(0, TILE)[:, None]
        is_row = (rows < length) & (features < SIZE)
        queries = tl.load(query + rows * query_tokens, is_row, 0.0)
        highest = tl.full([TILE], -1e30, tl.float32)
        total = tl.zeros([TILE], tl.float32)
        sums = tl.zeros([TILE, WIDTH], tl.float32)
        low, high = 0, length
        if WINDOW:
            low, high = tl.maximum(first - WINDOW + 1, 0), tl.minimum(first + TILE + WINDOW - 1, length)
        for at in range(low, high, TILE):
            columns = at + tl.arange(0, TILE)
            is_key = (columns[:, None] < high) & (features < SIZE)
            keys = tl.load(key + columns[:, None] * key_tokens, is_key, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            distances = columns[None, :] - rows
            if bias is not None:
                clamped = tl.minimum(tl.maximum(distances, -REACH), REACH)
                scores += tl.load(bias + head * (2 * REACH + 1) + REACH + clamped)
            if WINDOW:
                scores = tl.where(tl.abs(distances) < WINDOW, scores, float("-inf"))
            scores = tl.where(columns[None, :] < high, scores, float("-inf"))
            top = tl.maximum(highest, tl.max(scores, 1))
            weights, kept = tl.exp(scores - top[:, None]), tl.exp(highest - top)
            values = tl.load(value + columns[:, None] * value_tokens, is_key, 0.0)
            sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None], input_precision="ieee")
            highest, total = top, total * kept + tl.sum(weights, 1)
        # A row past the sequence's end may have seen no key.
        tl.store(out + rows * (HEADS * SIZE), sums / tl.maximum(total, 1e-30)[:, None], is_row)


@register_kernel("encoder_attention", "triton")
def encoder_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor,
    out: Tensor,
    scale: float,
    window: int,
) -> None:
    (tokens, heads, size), sequences = query.shape, len(query_starts) - 1
    width = max(16, next_power_of_2(size))
    tile = max(16, min(32 if query.dtype == torch.float32 else 64, _TILE_BYTES // (width * query.itemsize)))
    # Enough programs for the longest text that the step may have, but not thousands that find no work.
    splits = min(
        ceil_div(tokens, tile), max(2, ceil_div(32 * count_processors(out.device), sequences * heads))
    )
    rows = [x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value)]
    encoder_attention_kernel[sequences, heads, splits](
        *(each for x in rows for each in (x, *x.stride()[:2])), bias, query_starts, out, scale, HEADS=heads,
        GROUP=heads // key.shape[1], SIZE=size, WIDTH=width, REACH=0 if bias is None else bias.shape[1] // 2,
        WINDOW=window, TILE=tile, num_stages=2,
    )  # fmt: skip
