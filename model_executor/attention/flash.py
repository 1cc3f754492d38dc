"""Paged attention through flash-attn 2. Importing this module registers it as the `flash_attn` kernel.

Only pure decode may be captured in a full graph. In every other batch each sequence must own at least one
row, since the library needs a bound on the query length and the lengths themselves are on the device.
"""

import torch
import torch.nn.functional as F
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from compilation.ops import register_kernel


@register_kernel("paged_attention", "flash_attn")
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
    if key_cache.dtype != query.dtype:
        raise ValueError(
            f"flash_attn cannot read a {key_cache.dtype} cache with {query.dtype} activations; "
            "leave kv_cache_dtype at auto, or set attention_backend to triton"
        )
    for feature, is_used in [
        ("chunked attention", chunk > 0),
        ("attention sinks", sinks is not None),
        ("a value size that differs from the key size", value_cache.shape != key_cache.shape),
    ]:
        if is_used:
            raise ValueError(f"flash_attn does not support {feature}; set attention_backend to triton")
    tokens, sequences = query.shape[0], seq_lens.shape[0]
    options = {
        "block_table": block_tables,
        "softmax_scale": scale,
        "causal": True,
        # The library counts the keys before the token, not the token itself.
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": softcap,
        "alibi_slopes": slopes,
    }
    if tokens == sequences:
        result = flash_attn_with_kvcache(
            query.unsqueeze(1), key_cache, value_cache, cache_seqlens=seq_lens, **options
        ).squeeze(1)
    else:
        result = flash_attn_varlen_func(
            query,
            key_cache,
            value_cache,
            cu_seqlens_q=query_starts,
            cu_seqlens_k=F.pad(seq_lens.cumsum(0, dtype=torch.int32), (1, 0)),
            # At least 2, even for a padded decode batch. At 1 the library ignores cu_seqlens_q and takes
            # every row for a sequence.
            max_seqlen_q=tokens - sequences + 1,
            max_seqlen_k=block_tables.shape[1] * key_cache.shape[1],
            **options,
        )
    out.copy_(result)
