"""Launches paged attention. The grid and every scalar follow from shapes alone, as a CUDA graph needs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.attention_kernels import attention_kernel, merge_splits_kernel
from model_executor.kernels.triton.layout import (
    ceil_div,
    count_processors,
    next_power_of_2,
    require_readable_caches,
)

MAX_SPLITS = 32


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    # The keys are split as long as the grid stays within this many programs for each multiprocessor.
    programs_per_processor: int


def _tiling(features: int, element_size: int, cache_element_size: int, like_decode: bool) -> Tiling:
    """Each fits the 99 KiB of shared memory that consumer GPUs have.

    The block table's lookup takes half the pipeline, so it needs five stages to load one tile of keys while
    another is in use.
    """
    if features > 256:  # the smallest tile nearly fills the registers and the shared memory
        stages = 1 if max(element_size, cache_element_size) == 4 else 3
        rows = 16 if like_decode or element_size == 4 else 32
        return Tiling(rows, keys=16, warps=8, stages=stages, programs_per_processor=2)
    if element_size == 4:  # exact fp32 products bypass the tensor cores, and need far more registers
        return Tiling(rows=16 if like_decode else 32, keys=16, warps=8, stages=3, programs_per_processor=2)
    key_bytes = features * max(cache_element_size, element_size)
    if like_decode:
        return Tiling(rows=16, keys=min(16384 // key_bytes, 64), warps=4, stages=5, programs_per_processor=4)
    # Sixteen rows a warp, so that no softmax has to cross warps.
    rows = 128 if features <= 128 else 64
    keys = min(max(8192 // key_bytes, 16), 64)
    stages = 5 if keys * key_bytes <= 8192 else 3
    return Tiling(rows, keys, warps=rows // 16, stages=stages, programs_per_processor=1)


@register_kernel("paged_attention", "triton")
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    softcap: float,
    chunk: int = 0,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> None:
    require_readable_caches(key_cache, value_cache)
    tokens, heads, head_size = query.shape
    _, block_size, kv_heads, _ = key_cache.shape
    sequences, table_width = block_tables.shape
    group = heads // kv_heads
    value_size = out.shape[2]
    # 16 is the least that tl.dot takes.
    features, value_features = max(next_power_of_2(head_size), 16), max(next_power_of_2(value_size), 16)
    # Either tiling is right for any batch; the guess only decides the speed.
    tiling = _tiling(
        max(features, value_features), query.element_size(), key_cache.element_size(), tokens <= sequences
    )

    # The most rows that a sequence can leave unused in its last tile.
    slack = tiling.rows - math.gcd(tiling.rows, group)
    programs = (tokens * group + sequences * slack) // tiling.rows * kv_heads
    wanted_splits = count_processors(query.device) * tiling.programs_per_processor // programs
    key_tiles = ceil_div(window or chunk or table_width * block_size, tiling.keys)
    splits = max(min(wanted_splits, key_tiles, MAX_SPLITS), 1)
    partial_rows = tokens * heads * splits if splits > 1 else 0
    partials = query.new_empty(partial_rows, value_size, dtype=torch.float32)
    log_sums = query.new_empty(partial_rows, dtype=torch.float32)

    attention_kernel[programs, splits](
        query,
        key_cache,
        value_cache,
        block_tables,
        query_starts,
        seq_lens,
        sinks,
        slopes,
        out,
        partials,
        log_sums,
        *query.stride()[:2],
        block_tables.stride(0),
        sequences,
        scale,
        KV_HEADS=kv_heads,
        GROUP=group,
        D=head_size,
        VALUE_D=value_size,
        STORED=key_cache.shape[3],
        VALUE_STORED=value_cache.shape[3],
        BLOCK_SIZE=block_size,
        WINDOW=window,
        SOFTCAP=softcap,
        CHUNK=chunk,
        ROWS=tiling.rows,
        SLACK=slack,
        KEYS=tiling.keys,
        FEATURES=features,
        VALUE_FEATURES=value_features,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        merge_splits_kernel[(tokens * heads,)](
            partials, log_sums, out, splits, D=value_size, FEATURES=value_features, MAX_SPLITS=MAX_SPLITS
        )
