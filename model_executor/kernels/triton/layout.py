"""Shapes and strides that several kernels rely on."""

import functools

import torch
from torch import Tensor

from compilation.ops.quantized import SCALE_BYTES

# One 16-byte load of 16-bit values for each thread of four warps.
ELEMENTS_PER_PROGRAM = 1024


# Triton has these two as well, but as compile-time functions that cost microseconds to call from Python.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def count_processors(device: torch.device) -> int:
    if device.type == "cpu":  # Triton's interpreter, where each further program only costs time
        return 4
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def shared_bytes_per_processor(device: torch.device) -> int:
    if device.type == "cpu":
        return 228 << 10
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


@functools.cache
def has_wgmma(device: torch.device) -> bool:
    """Whether its tensor cores go on reading registers after their instruction has been issued."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def has_dependent_launch(device: torch.device) -> bool:
    """Whether a kernel can start while the one before it is still running, and wait for it later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def head_tile(heads: int, head_size: int) -> tuple[int, int]:
    """The [heads, features] of a token that one program takes. Triton needs powers of two."""
    features = next_power_of_2(head_size)
    return min(next_power_of_2(heads), max(1, ELEMENTS_PER_PROGRAM // features)), features


def require_readable_caches(key_cache: Tensor, value_cache: Tensor) -> None:
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError(
            "the Triton kernels need contiguous [blocks, block_size, kv_heads, D] caches, "
            f"not strides {key_cache.stride()} and {value_cache.stride()}"
        )
    for cache in key_cache, value_cache:
        if cache.element_size() == 1 and cache.shape[3] % SCALE_BYTES:  # its scales would be misaligned
            raise ValueError(
                f"the Triton kernels need a head size that {SCALE_BYTES} divides for an 8-bit cache, "
                f"not {cache.shape[3] - SCALE_BYTES}"
            )
