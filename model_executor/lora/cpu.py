"""The `cpu` overload of `add_lora`."""

from pathlib import Path

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.native.launch import empty_strided
from compilation.ops import register_kernel
from model_executor.kernels.cpu import library
from model_executor.lora.ops import MAX_SOURCES, require_layout

# The codes of vec.h.
_DTYPES = {torch.float32: 0, torch.float16: 1}


def load(cache: CompileCache, target: str = "native") -> None:
    source = Path(library.__file__).with_name("lora.cpp")
    library.load_extension(cache, source, {"add_lora": "pipippppp" + 10 * "i"}, target)


@register_kernel("add_lora", "cpu", recordable=True)
def add_lora(
    base: Tensor, x: Tensor, slots: Tensor, ranks: Tensor, down: Tensor, up: Tensor, widths: list[int]
) -> Tensor:
    require_layout(base, x, slots, ranks, down, up, widths)
    if x.dtype != torch.float32 or down.dtype not in _DTYPES:
        raise ValueError(f"the CPU kernel cannot apply {down.dtype} adapters to {x.dtype} inputs")
    out = empty_strided(tuple(base.shape), (base.shape[1], 1), torch.float32)
    library.kernels["add_lora"](
        base, base.stride(0), x, x.stride(0), slots, ranks, down, up, out, _DTYPES[down.dtype],
        *x.shape, *down.shape[:3], *widths, *[0] * (MAX_SOURCES - len(widths)), torch.get_num_threads(),
    )  # fmt: skip
    return out
