"""Launches the sampler: three kernels, whatever the rows ask for.

All that varies is in the plan, a tensor of int32 words, so a CUDA graph can hold the launches. After a header
and the fields of each row come the lists and masks that those fields point to. Rows past the plan's own
number are left alone.
"""

import torch
from torch import Tensor

from model_executor.kernels.triton.layout import ceil_div, next_power_of_2
from model_executor.kernels.triton.sampling_kernels import (
    GROUP,
    adjust_kernel,
    count_tokens_kernel,
    draw_kernel,
)

# The groups that a program adjusts, and that a drawing one reads at once.
_TILE_GROUPS, _BATCH = 16, 32


def sample(logits: Tensor, plan: Tensor, counts: Tensor, results: Tensor, tokens: Tensor) -> None:
    """Adjusts fp32 `logits` in place. `tokens` must still hold the last step's, which penalties may read."""
    rows, vocab_size = logits.shape
    tiles = ceil_div(vocab_size, _TILE_GROUPS * GROUP.value)
    maxima, masses = (logits.new_empty(rows, tiles * _TILE_GROUPS) for _ in range(2))
    listed, healths = (logits.new_empty(rows, tiles * n, dtype=torch.int32) for n in (_TILE_GROUPS, 1))
    count_tokens_kernel[(rows,)](plan, counts, vocab_size, num_warps=8)
    adjust_kernel[rows, tiles](
        logits, plan, counts, tokens, maxima, masses, healths, logits.stride(0), vocab_size, _TILE_GROUPS
    )
    draw_kernel[(rows,)](
        logits,
        plan,
        maxima,
        masses,
        healths,
        listed,
        results,
        tokens,
        logits.stride(0),
        VOCAB=vocab_size,
        TILES=tiles,
        TILE_GROUPS=_TILE_GROUPS,
        PADDED_TILES=next_power_of_2(tiles),
        BATCH=_BATCH,
        num_warps=16,
    )
