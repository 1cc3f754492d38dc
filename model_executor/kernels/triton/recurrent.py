"""The `triton` overloads of `conv` and `scan`."""

import torch
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.layout import ceil_div, count_processors, next_power_of_2
from model_executor.kernels.triton.recurrent_kernels import chunked_scan_kernel, conv_kernel, scan_kernel

_CONV_ROWS, _CONV_CHANNELS = 16, 128
# A longer chunk spills registers.
_CHUNK, _CHUNK_COLUMNS = 16, 32
# Of a state, in the registers of one program.
_STATE_ELEMENTS = 4096
# Chunks multiply the state in the activations' type. It could overflow float16, and fp32 lacks registers.
_MOST_CHUNKED_KEYS = {torch.bfloat16: 128, torch.float32: 16}


def _rows(x: Tensor) -> tuple[Tensor | int, ...]:
    x = x if x.stride(-1) == 1 else x.contiguous()
    return x, *x.stride()[:-1]


@register_kernel("conv", "triton")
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
    (tokens, channels), sequences, kept = x.shape, len(read_slots), history.shape[1]
    rows, parts = max(_CONV_ROWS, next_power_of_2(kept)), ceil_div(channels, _CONV_CHANNELS)
    # Enough programs for the longest prompt that the step may have, but not thousands that find no work.
    most = ceil_div(32 * count_processors(x.device), sequences * parts)
    splits = max(1, min(ceil_div(tokens - sequences + 1, rows), most))
    conv_kernel[sequences, parts, splits](
        *_rows(x), taps.contiguous(), bias, history, read_slots, write_slots, query_starts, seq_lens, out,
        sequences, CHANNELS=channels, WIDTH=len(taps), DILATION=dilation, KEPT=kept,
        KEPT_TILE=next_power_of_2(kept), ACTIVATION=activation, ROWS=rows, TILE=_CONV_CHANNELS,
    )  # fmt: skip


@register_kernel("scan", "triton")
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
    (tokens, groups, key_size), (_, heads, value_size), sequences = key.shape, out.shape, len(read_slots)
    keys, (by_key, by_value) = max(16, next_power_of_2(key_size)), (size > 1 for size in log_decay.shape[2:])
    inputs = (
        *_rows(query), *_rows(key), *_rows(value), log_decay.contiguous(),
        beta if beta is None else beta.contiguous(),
        states, read_slots, write_slots, query_starts, seq_lens, out, sequences, scale,
    )  # fmt: skip
    sizes = {
        "HEADS": heads,
        "GROUPS": groups,
        "K": key_size,
        "V": value_size,
        "KEYS": keys,
        "NORMALIZE": normalize,
    }
    # Matmuls can take a chunk of tokens at once only if a whole state decays alike.
    decays_alike = not (by_key or by_value or rates is not None)
    if tokens > sequences and decays_alike and keys <= _MOST_CHUNKED_KEYS.get(key.dtype, 0):
        chunked_scan_kernel[sequences, heads, ceil_div(value_size, _CHUNK_COLUMNS)](
            *inputs, **sizes, COLUMNS=_CHUNK_COLUMNS, CHUNK=_CHUNK, LEVELS=_CHUNK.bit_length() - 1,
            PRECISION="ieee" if out.dtype == torch.float32 else "tf32", num_warps=8, num_stages=1,
        )  # fmt: skip
        return
    columns = min(next_power_of_2(value_size), max(8, _STATE_ELEMENTS // keys), 64)
    scan_kernel[sequences, heads, ceil_div(value_size, columns)](
        *inputs, None if rates is None else rates.contiguous(), **sizes,
            COLUMNS=columns, BY_KEY=by_key, BY_VALUE=by_value,
    )  # fmt: skip
