"""Launches paged attention. The grid and every scalar follow from shapes alone, as a CUDA graph needs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton import tiles
from model_executor.kernels.triton.attention_kernels import (
    DECODING,
    EVERY,
    PREFILLING,
    attention_kernel,
    merge_splits_kernel,
)
from model_executor.kernels.triton.layout import (
    ceil_div,
    count_processors,
    next_power_of_2,
    require_readable_caches,
    shared_bytes_per_processor,
)

MAX_SPLITS = 32
# CUDA keeps this much shared memory for itself in each program.
_RESERVED_SHARED_BYTES = 1024


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    # The keys are split as long as the grid stays within this many programs for each multiprocessor.
    programs_per_processor: int


class Heads(NamedTuple):
    """What the best tiling depends on."""

    like_decode: bool
    dtype: torch.dtype
    cache_dtype: torch.dtype
    # The larger of the key and value sizes, rounded up to a power of two.
    features: int
    group: int

    @property
    def shape(self) -> tiles.Shape:
        return "decode_attention" if self.like_decode else "prefill_attention", *self[1:]

    @property
    def key_bytes(self) -> int:
        return self.features * max(self.dtype.itemsize, self.cache_dtype.itemsize)

    def default_tiling(self, device: torch.device) -> Tiling:
        """Each fits the 99 KiB of shared memory that consumer GPUs have, unless the device has more.

        The block table's lookup takes half the pipeline, so it needs five stages to load one tile of keys
        while another is in use.
        """
        size, key_bytes = self.dtype.itemsize, self.key_bytes
        if self.features > 256:  # the smallest tile nearly fills the registers and the shared memory
            rows = 16 if self.like_decode or size == 4 else 32
            return self.tiling(
                device, rows, keys=16, warps=8, stages=3 if key_bytes < 4 * self.features else 1
            )
        if size == 4:  # exact fp32 products bypass the tensor cores, and need far more registers
            return self.tiling(device, rows=16 if self.like_decode else 32, keys=16, warps=8, stages=3)
        if self.like_decode:
            return self.tiling(device, rows=16, keys=min(16384 // key_bytes, 64), warps=4, stages=5)
        # Sixteen rows a warp, so that no softmax has to cross warps.
        rows = 128 if self.features <= 128 else 64
        # A cache that has to be converted passes through registers, and so does a wide head's sum.
        has_registers = self.cache_dtype == self.dtype and self.features <= 128
        tile_bytes = 16384 if has_registers and shared_bytes_per_processor(device) >= 164 << 10 else 8192
        keys = min(max(tile_bytes // key_bytes, 16), 64)
        return self.tiling(device, rows, keys, rows // 16, stages=5 if keys * key_bytes <= tile_bytes else 3)

    def tiling(self, device: torch.device, rows: int, keys: int, warps: int, stages: int) -> Tiling:
        """With as many programs for each multiprocessor as can be resident together."""
        buffers = max((stages - 1) // 2, 1)
        shared = 2 * buffers * keys * self.key_bytes + rows * (self.features + keys) * self.dtype.itemsize
        by_memory = shared_bytes_per_processor(device) // (shared + _RESERVED_SHARED_BYTES)
        # A multiprocessor has 64k registers. A thread takes about 128, or 256 with a tall tile.
        by_registers = (16 if rows <= 32 else 8) // warps
        return Tiling(rows, keys, warps, stages, max(min(by_memory, by_registers), 1))

    def best_tiling(self, device: torch.device) -> Tiling:
        measured = tiles.find(device, self.shape)
        return Tiling(*measured.tile) if measured and measured.tile else self.default_tiling(device)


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
    latent_query: Tensor | None = None,
    ahead: Tensor | None = None,
) -> None:
    require_readable_caches(key_cache, value_cache)
    tokens, sequences = len(query), len(seq_lens)
    features = _padded(max(query.shape[2], out.shape[2]))
    group = query.shape[1] // key_cache.shape[2]
    tensors = query, key_cache, value_cache, block_tables, query_starts, seq_lens, out

    def run(like_decode: bool, takes: int) -> None:
        tiling = Heads(like_decode, query.dtype, key_cache.dtype, features, group).best_tiling(query.device)
        launch(tiling, takes, *tensors, scale, window, softcap, chunk, sinks, slopes, latent_query, ahead)

    # Either tiling is right for any batch; the guess only decides the speed.
    if tokens <= sequences or sequences == 1:
        run(tokens <= sequences, EVERY.value)
    else:  # In this order, since the first merge writes every row.
        run(False, PREFILLING.value)
        run(True, DECODING.value)


def _padded(features: int) -> int:
    return max(next_power_of_2(features), 16)  # the least that tl.dot takes


def launch(
    tiling: Tiling,
    takes: int,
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
    latent_query: Tensor | None = None,
    ahead: Tensor | None = None,
) -> None:
    tokens, heads, head_size = query.shape
    _, block_size, kv_heads, _ = key_cache.shape
    sequences, table_width = block_tables.shape
    group = heads // kv_heads
    value_size = out.shape[2]
    features, value_features = _padded(head_size), _padded(value_size)

    # The most rows that a sequence can leave unused in its last tile.
    slack = tiling.rows - math.gcd(tiling.rows, group)
    if takes == DECODING.value:
        tokens, row_tiles = sequences, sequences * ceil_div(group, tiling.rows)
    else:
        row_tiles = (tokens * group + sequences * slack) // tiling.rows
    programs = row_tiles * kv_heads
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
        None if latent_query is None else latent_query.contiguous(),
        ahead,
        out,
        partials,
        log_sums,
        *query.stride()[:2],
        block_tables.stride(0),
        sequences,
        takes,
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
        # All that three programs can have. Left to itself, Triton 3.6 takes fewer and spills.
        maxnreg=168 if tiling.programs_per_processor == 3 else None,
    )
    if splits > 1:
        merge_splits_kernel[(tokens * heads,)](
            partials,
            log_sums,
            out,
            query_starts,
            splits,
            takes,
            heads,
            value_size,
            value_features,
            MAX_SPLITS,
        )
