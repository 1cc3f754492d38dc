"""The `cpu` overload of `encoder_attention`."""

import torch
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.cpu.arguments import dense, strided
from model_executor.kernels.cpu.library import kernels


@register_kernel("encoder_attention", "cpu", recordable=True)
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
    (tokens, heads, size), kv_heads = query.shape, key.shape[1]
    if (
        out.shape != query.shape
        or heads % kv_heads
        or not key.shape == value.shape == (tokens, kv_heads, size)
    ):
        raise ValueError(f"queries {list(query.shape)} do not suit {list(key.shape)} and {list(value.shape)}")
    if bias is not None and bias.shape[1] % 2 == 0:
        raise ValueError(f"a bias by distance needs an odd width, not {bias.shape[1]}")
    kernels["encoder_attention"](
        *strided(query, 3), *strided(key, 3), *strided(value, 3), dense(bias, torch.float32, heads),
        dense(query_starts, torch.int32), dense(out, torch.float32), tokens, len(query_starts) - 1,
        heads, kv_heads, size, 0 if bias is None else bias.shape[1] // 2, window,
        torch.get_num_threads(), scale,
    )  # fmt: skip
