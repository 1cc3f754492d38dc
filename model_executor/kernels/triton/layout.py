"""Shapes and strides that several kernels rely on."""

from torch import Tensor

# One 16-byte load of 16-bit values for each thread of four warps.
ELEMENTS_PER_PROGRAM = 1024


# Triton has these two as well, but as compile-time functions that cost microseconds to call from Python.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def head_tile(heads: int, head_size: int) -> tuple[int, int]:
    """The [heads, features] of a token that one program takes. Triton needs powers of two."""
    features = next_power_of_2(head_size)
    return min(next_power_of_2(heads), max(1, ELEMENTS_PER_PROGRAM // features)), features


def require_contiguous_caches(key_cache: Tensor, value_cache: Tensor) -> None:
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError(
            "the Triton kernels need contiguous [blocks, block_size, kv_heads, D] caches, "
            f"not strides {key_cache.stride()} and {value_cache.stride()}"
        )
