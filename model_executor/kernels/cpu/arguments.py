"""Checks what the C++ takes on trust, and puts tensors in the form that it wants."""

import math
from typing import Any

import torch
from torch import Tensor

from compilation.native.launch import empty_strided

# The codes of vec.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
SCALED_FLOAT16 = 4
ACTIVATIONS = {"": 0, "silu": 1, "gelu_tanh": 2, "gelu": 3, "relu": 4, "relu2": 5}


def result(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    strides = (
        (shape[1], 1) if len(shape) == 2 else tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    )
    return empty_strided(shape, strides, dtype)


def strided(x: Tensor, dims: int) -> tuple[Any, ...]:
    """Activations, and every stride but the last."""
    strides = x.stride()
    if x.dtype != torch.float32 or len(strides) != dims:
        raise ValueError(f"a CPU kernel needs fp32 in {dims} dimensions, not {x.dtype} {list(x.shape)}")
    if strides[-1] != 1:
        x = x.contiguous()
        strides = x.stride()
    return x, *strides[:-1]


def dense(x: Tensor | None, dtype: torch.dtype, length: int | None = None) -> Tensor | None:
    if x is not None and (x.dtype != dtype or not x.is_contiguous() or length not in (None, x.shape[0])):
        raise ValueError(
            f"a CPU kernel needs contiguous {dtype} of length {length}, not {x.dtype} {list(x.shape)}"
        )
    return x
