"""Writes bf16 weights in the layouts of `compilation.ops.bfloat`."""

import torch
from torch import Tensor

from model_executor.kernels.cpu.arguments import require_packed
from model_executor.kernels.cpu.library import kernels

# Bounds the copy of rows that are of another type or layout.
_WEIGHTS_AT_ONCE = 1 << 22


def write_bfloat_rows(
    rows: Tensor, weight: Tensor, spill: Tensor | None, first: int, part_features: int
) -> None:
    """Writes the features from `first` on. The others keep their values."""
    bits, depth, width = 16 if spill is None else 12, rows.shape[1], weight.shape[3]
    require_packed(weight, spill, (len(weight), part_features, depth), bits, 1)
    most = max(_WEIGHTS_AT_ONCE // (depth * width), torch.get_num_threads()) * width
    while len(rows):
        part, feature = divmod(first, part_features)
        count = min(len(rows), part_features - feature, most - feature % width)
        slab = rows[:count].to("cpu", torch.bfloat16)
        slab = slab if slab.stride(1) == 1 else slab.contiguous()
        kernels["pack_bfloat"](
            slab, slab.stride(0), weight[part], None if spill is None else spill[part], bits, feature, count,
            part_features, depth, torch.get_num_threads(),
        )  # fmt: skip
        rows, first = rows[count:], first + count
