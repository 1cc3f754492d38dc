"""Paged attention through PyTorch's scaled_dot_product_attention, one sequence at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops import register_kernel


@register_kernel("paged_attention", "sdpa")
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
) -> None:
    if softcap:
        raise ValueError("the sdpa attention backend cannot run a model that caps its attention scores")
    starts = query_starts.tolist()
    for index, length in enumerate(seq_lens.tolist()):
        start, end = starts[index], starts[index + 1]
        if start == end or length == 0:
            continue
        positions = torch.arange(length, device=query.device)
        block_size = key_cache.shape[1]
        slots = block_tables[index, positions // block_size].long(), positions % block_size
        q, k, v = (
            x.to(query.dtype).transpose(0, 1)
            for x in (query[start:end], key_cache[slots], value_cache[slots])
        )
        distance = positions[start - end :, None] - positions
        visible = (distance >= 0) & (distance < (window or length))
        result = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out[start:end] = result.transpose(0, 1)
