"""The reference of attention that looks both ways, and so needs no cache."""

import itertools

import torch
from torch import Tensor

from compilation.ops.registry import define_op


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
    """Each token attends to all of its sequence, or with a `window` to those that are less than that away.

    query and `out` are [T, H, D], and key and value [T, a divisor of H, D]. Sequence s has the rows from
    query_starts[s] up to query_starts[s + 1], and rows after the last come out unspecified. `bias` is fp32
    [H, 2R + 1]: a key that lies d after its query adds bias[h, R + d] to its score, with d clamped to ±R.
    """
    out.zero_()
    key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    for start, end in itertools.pairwise(query_starts.tolist()):
        positions = torch.arange(end - start, device=query.device)
        distances = positions - positions[:, None]
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), key[start:end]) * scale
        if bias is not None:
            reach = bias.shape[1] // 2
            scores += bias[:, distances.clamp(-reach, reach) + reach]
        if window:
            scores.masked_fill_(distances.abs() >= window, -torch.inf)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(2), value[start:end])


define_op(encoder_attention, lambda *_: None, mutated=("out",))
