"""The op that adds each row's adapter to a layer's output, and the layout of its weights.

A layer may merge several of the checkpoint's, its sources, each with a pair of matrices of its own. With S
slots, K inputs and the highest rank rounded up to R, both are kept in panels of 16:

    ranks  int32 [S, sources]            0 where the adapter leaves a source alone
    down   [S, sources, R / 16, K, 16]   PEFT's lora_A
    up     [S, panels, R, 16]            PEFT's lora_B times its scale; each source begins a new panel

Zeros fill up a source's last panel, and a rank up to a multiple of 16. Beyond that a slot may hold anything.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 16
MAX_SOURCES = 3


def count_panels(size: int) -> int:
    return -(-size // PANEL)


def pack_down(matrix: Tensor) -> Tensor:
    """From [rank, K]."""
    return _in_panels(matrix).contiguous()


def pack_up(matrix: Tensor) -> Tensor:
    """From [features, rank]."""
    return _in_panels(F.pad(matrix, (0, -matrix.shape[1] % PANEL))).contiguous()


def _in_panels(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL)).transpose(1, 2)


def add_lora(
    base: Tensor, x: Tensor, slots: Tensor, ranks: Tensor, down: Tensor, up: Tensor, widths: list[int]
) -> Tensor:
    """base [T, sum(widths)] is the layer's output for x [T, K], and `widths` are its sources' features.

    The first T of the int32 `slots` name each row's adapter; -1 is none.
    """
    out = base.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    slots = slots[: len(x)]
    for slot in slots[slots >= 0].unique().tolist():
        rows, column, panel = slots == slot, 0, 0
        for source, (width, rank) in enumerate(zip(widths, ranks[slot].tolist(), strict=True)):
            first = down[slot, source].transpose(1, 2).flatten(0, 1)[:rank]
            second = up[slot, panel:, :rank].transpose(1, 2).flatten(0, 1)[:width]
            narrow = F.linear(x[rows].float(), first.float()).to(x.dtype)
            out[rows, column : column + width] += F.linear(narrow.float(), second.float())
            column, panel = column + width, panel + count_panels(width)
    return out.to(base.dtype)


def require_output_of(base: Tensor, x: Tensor) -> None:
    if (len(base), base.dtype, base.stride(1)) != (len(x), x.dtype, 1):
        raise ValueError(f"{base.dtype} {list(base.shape)} is no output for {x.dtype} inputs {list(x.shape)}")


def require_layout(
    x: Tensor, features: int, slots: Tensor, ranks: Tensor, down: Tensor, up: Tensor, widths: Sequence[int]
) -> None:
    """What the kernels take on trust."""
    (tokens, depth), (count, _, blocks, *_) = x.shape, down.shape
    fits = (
        len(widths) <= MAX_SOURCES
        and features == sum(widths)
        and len(slots) >= tokens
        and ranks.shape == (count, len(widths))
        and down.shape == (count, len(widths), blocks, depth, PANEL)
        and up.shape == (count, sum(map(count_panels, widths)), blocks * PANEL, PANEL)
        and slots.dtype == ranks.dtype == torch.int32
        and down.dtype == up.dtype
        and x.stride(1) == 1
        and all(tensor.is_contiguous() for tensor in (slots, ranks, down, up))
    )
    if not fits:
        raise ValueError(
            f"adapters {list(down.shape)} and {list(up.shape)} of {down.dtype} are not laid out for "
            f"{x.dtype} inputs {list(x.shape)} and outputs {widths}"
        )
