"""The `cpu` overloads of `conv` and `scan`."""

import torch
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.cpu.arguments import ACTIVATIONS, dense, strided
from model_executor.kernels.cpu.library import kernels


def _step(
    states: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    out: Tensor,
) -> tuple[Tensor | int | None, ...]:
    tokens, sequences = len(out), len(read_slots)
    return (
        dense(states, torch.float32), dense(read_slots, torch.int32), dense(write_slots, torch.int64, tokens),
        dense(query_starts, torch.int32, sequences + 1), dense(seq_lens, torch.int32, sequences),
        dense(out, torch.float32), tokens, sequences,
    )  # fmt: skip


@register_kernel("conv", "cpu", recordable=True)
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
    (width, channels), kept = taps.shape, history.shape[1]
    if (
        x.shape != out.shape
        or not x.shape[1] == history.shape[2] == channels
        or kept < (width - 1) * dilation
    ):
        raise ValueError(f"taps {list(taps.shape)} do not suit {list(x.shape)} after {list(history.shape)}")
    kernels["conv"](
        *strided(x, 2), dense(taps, torch.float32), dense(bias, torch.float32, channels),
        *_step(history, read_slots, write_slots, query_starts, seq_lens, out),
        channels, width, kept, dilation, ACTIVATIONS[activation], torch.get_num_threads(),
    )  # fmt: skip


@register_kernel("scan", "cpu", recordable=True)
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
    (tokens, groups, key_size), (_, heads, value_size) = key.shape, out.shape
    fits = query.shape == key.shape and value.shape == out.shape and heads % groups == 0
    if not fits or {each.shape[-3:] for each in (states, rates) if each is not None} != {
        (heads, key_size, value_size)
    }:
        raise ValueError(f"states {list(states.shape)} do not suit {list(key.shape)} and {list(value.shape)}")
    by_key, by_value = (size > 1 for size in log_decay.shape[2:])
    decay = log_decay.expand(tokens, heads, key_size if by_key else 1, value_size if by_value else 1).flatten(
        2
    )
    decay_strides = (value_size if by_value else 1) * by_key, int(by_value)
    kernels["scan"](
        *strided(query, 3), *strided(key, 3), *strided(value, 3), *strided(decay, 3), *decay_strides,
        *((None, 0) if beta is None else strided(beta, 2)), dense(rates, torch.float32),
        *_step(states, read_slots, write_slots, query_starts, seq_lens, out),
        heads, groups, key_size, value_size, normalize, torch.get_num_threads(), scale,
    )  # fmt: skip
