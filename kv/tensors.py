"""The tensors behind the blocks."""

import ctypes
import mmap
import os
import sys

import torch
from torch import Tensor

from kv.layout import CacheLayout

# Python exposes this flag only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def allocate_caches(
    layout: CacheLayout, num_blocks: int, device: torch.device | str
) -> list[tuple[Tensor, Tensor]]:
    """Zeroed keys and values for each layer, all of shape [blocks, block_size, kv_heads, head_dim].

    With `heads_first`, keys lie in memory as [blocks, kv_heads, head_dim, block_size] and values as
    [blocks, kv_heads, block_size, head_dim]. No tensor is a view: the compiler copies inputs that alias
    when a graph writes to them.
    """
    tokens, heads, dim = layout.block_size, layout.num_kv_heads, layout.stored_dim
    shape = (num_blocks, tokens, heads, dim)
    block = tokens * heads * dim
    if layout.heads_first:
        key_strides, value_strides = (block, 1, dim * tokens, tokens), (block, dim, tokens * dim, 1)
    else:
        key_strides = value_strides = (block, heads * dim, dim, 1)
    dtype = getattr(torch, layout.dtype)

    def allocate(strides: tuple[int, ...]) -> Tensor:
        if torch.device(device).type != "cpu":
            return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        storage = _untouched_memory(num_blocks * block * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    return [(allocate(key_strides), allocate(value_strides)) for _ in range(layout.num_layers)]


def release_pages(cache: Tensor) -> None:
    """Makes a CPU tensor of `allocate_caches` untouched again, at the same address."""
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
