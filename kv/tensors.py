"""The tensors behind the blocks."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from kv.layout import StateLayout
from kv.specs import PoolSize, TensorSpec

# Python exposes this flag only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def allocate_state(
    layout: StateLayout, pools: Sequence[PoolSize], device: torch.device | str
) -> list[Tensor]:
    """The layout's tensors, zeroed. None is a view: the compiler copies inputs that alias if it writes."""
    return [_allocate(part, pools[pool].num_blocks, torch.device(device)) for part, pool in layout.tensors]


def _allocate(spec: TensorSpec, num_blocks: int, device: torch.device) -> Tensor:
    order, dtype = spec.order or range(len(spec.shape)), getattr(torch, spec.dtype)
    inner = {dim: math.prod(spec.shape[later] for later in order[at + 1 :]) for at, dim in enumerate(order)}
    shape, strides = (
        (num_blocks, *spec.shape),
        (math.prod(spec.shape), *map(inner.__getitem__, sorted(order))),
    )
    if device.type != "cpu":
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
    storage = _untouched_memory(num_blocks * spec.nbytes)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def release_pages(cache: Tensor) -> None:
    """Makes a CPU tensor of `allocate_state` untouched again, at the same address."""
    storage, libc = cache.untyped_storage(), ctypes.CDLL(None, use_errno=True)
    if libc.madvise(
        ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _untouched_memory(num_bytes: int) -> torch.UntypedStorage:
    """Reads as zeros, and a page becomes resident only when it is written."""
    try:
        pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"cannot reserve {num_bytes:,} bytes for one tensor of the KV cache ({error}); "
            "lower num_gpu_blocks_override or kv_cache_memory_bytes"
        ) from None
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
