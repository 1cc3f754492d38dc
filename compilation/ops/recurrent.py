"""The references of the ops that carry a state from token to token.

Both take their sequences as `paged_attention` does, and keep fp32 state in slots. `read_slots` is int32
[S, 1]: the slot that a sequence starts from, or -1 for zeros, or -2 to go on from the sequence before it.
`write_slots` is int64 [T]: the slot that gets the state after each row, or -1 for none. A sequence may write
the slot that it reads, but no other that the step reads. Rows of padding come out unspecified.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from compilation.ops.reference import activate
from compilation.ops.registry import define_op

GO_ON = -2
NORM_EPS = 1e-6


def conv(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    history: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    activation: str,
    dilation: int,
) -> None:
    """A causal convolution of each channel of x [T, C] with its fp32 `taps` [W, C], the last for the newest.

    `history` [slots, at least (W - 1) * dilation, C] has a sequence's last inputs, the newest last.
    """
    out.zero_()
    kept, writes = history.shape[1], write_slots.tolist()
    for rows, before in _runs(history, read_slots, query_starts, seq_lens):
        inputs = torch.cat([before, x[rows.start : rows.stop].float()])
        ages = reversed(range(0, len(taps) * dilation, dilation))
        total = sum(tap * inputs[kept - age :][: len(rows)] for tap, age in zip(taps, ages, strict=True))
        total = total + (taps.new_zeros(()) if bias is None else bias)
        out[rows.start : rows.stop] = activate(total, activation) if activation else total
        for done, row in enumerate(rows, 1):
            if writes[row] >= 0:
                history[writes[row]] = inputs[done : done + kept]


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    states: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    scale: float,
    normalize: bool,
) -> None:
    """Each head has a matrix [K, V], which every token decays, adds key times value to, and then queries.

    query and key are [T, groups of heads, K], and with `normalize` are first given the length 1. value and
    `out` are [T, H, V]. The decay is exp(log_decay * rates), with log_decay [T, H, 1 or K, 1 or V] and the
    optional rates [H, K, V]. Given `beta` [T, H], a token adds only that share of what the matrix lacks of
    its value, which is the delta rule. These three are fp32.
    """
    out.zero_()
    writes = write_slots.tolist()
    query, key = (x.float().repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    if normalize:
        query, key = (x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for x in (query, key))
    for rows, state in _runs(states, read_slots, query_starts, seq_lens):
        for row in rows:
            state = state * (log_decay[row] if rates is None else log_decay[row] * rates).exp()
            added = value[row, :, None].float()
            if beta is not None:
                added = beta[row, :, None, None] * (
                    added - (key[row, :, :, None] * state).sum(1, keepdim=True)
                )
            state = state + key[row, :, :, None] * added
            out[row] = (query[row, :, :, None] * state).sum(1) * scale
            if writes[row] >= 0:
                states[writes[row]] = state


def _runs(
    slots: Tensor, read_slots: Tensor, query_starts: Tensor, seq_lens: Tensor
) -> Iterator[tuple[range, Tensor]]:
    """Rows that go on from one another, with the state before the first."""
    reads, starts = read_slots.flatten().tolist(), query_starts.tolist()
    heads = [index for index, read in enumerate(reads) if read != GO_ON]
    for first, end in zip(heads, [*heads[1:], len(reads)], strict=True):
        if seq_lens[first]:
            before = slots[reads[first]].clone() if reads[first] >= 0 else torch.zeros_like(slots[0])
            yield range(starts[first], starts[end]), before


define_op(conv, lambda *_: None, mutated=("history", "out"))
define_op(scan, lambda *_: None, mutated=("states", "out"))
