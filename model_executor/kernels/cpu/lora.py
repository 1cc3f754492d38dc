"""The `cpu` overload of `add_lora`, and the adapters of a matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.lora import MAX_SOURCES, require_layout, require_output_of
from model_executor.kernels.cpu.arguments import DTYPES, result, strided
from model_executor.kernels.cpu.library import kernels


def adapter_arguments(
    x: Tensor, features: int, slots: Tensor, ranks: Tensor, down: Tensor, up: Tensor, widths: Sequence[int]
) -> tuple[Any, ...]:
    """As lora.cpp takes them."""
    if x.dtype != torch.float32 or down.dtype not in (torch.float32, torch.float16):
        raise ValueError(f"the CPU kernel cannot apply {down.dtype} adapters to {x.dtype} inputs")
    require_layout(x, features, slots, ranks, down, up, widths)
    absent = [0] * (MAX_SOURCES - len(widths))
    return slots, ranks, down, up, DTYPES[down.dtype], *down.shape[:3], *widths, *absent


@register_kernel("add_lora", "cpu", recordable=True)
def add_lora(
    base: Tensor, x: Tensor, slots: Tensor, ranks: Tensor, down: Tensor, up: Tensor, widths: list[int]
) -> Tensor:
    require_output_of(base, x)
    adapters = adapter_arguments(x, base.shape[1], slots, ranks, down, up, widths)
    out = result(*base.shape)
    kernels["add_lora"](*adapters, *strided(base, 2), *strided(x, 2), out, *x.shape, torch.get_num_threads())
    return out
