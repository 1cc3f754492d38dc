"""Checks what the C++ takes on trust, and puts tensors in the form that it wants."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilation.native.launch import empty_strided
from compilation.ops.bfloat import BFLOAT_BITS, bfloat_shapes
from compilation.ops.int16 import GROUP, INT16_BITS, int16_shapes
from compilation.ops.packing import packed_shape
from compilation.ops.quantized import Coding, count_words
from model_executor.kernels.cpu.processor import panel_width

# The codes of vec.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.uint8: 5}
SCALED_FLOAT16, DOUBLE_INT8 = 4, 6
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


def require_packed(
    weight: Tensor, scales: Tensor | None, shape: Sequence[int], bits: int = 0, group: int = 0
) -> None:
    """`shape` is any stacked sizes, then the parts, the features of one, and the inputs."""
    (*stacked, parts, features, depth), width = shape, panel_width()
    tensors = [weight] if scales is None else [weight, scales]
    shapes: Sequence[tuple[int, ...]]
    if bits in BFLOAT_BITS:
        fits = all(tensor.dtype == torch.uint8 for tensor in tensors)
        shapes = bfloat_shapes(parts, features, depth, width, bits)
    elif bits == INT16_BITS:
        fits = [tensor.dtype for tensor in tensors] == [torch.int32, torch.float32] and group == GROUP
        shapes = int16_shapes(parts, features, depth, width)
    elif scales is None:
        fits = weight.dtype in (torch.float16, torch.float32) and bits == 0
        shapes = [packed_shape(parts, features, depth, width)]
    else:
        coding = Coding.of(bits)
        fits = (
            weight.dtype == torch.int32 and scales.dtype in coding.scale_dtypes and coding.takes_group(group)
        )
        depths = count_words(depth, bits), coding.count_scales(depth, max(group, 1))
        shapes = [packed_shape(parts, features, stored, width) for stored in depths]
    actual = [tensor.shape for tensor in tensors if tensor.is_contiguous()]
    if not fits or actual != [(*stacked, *each) for each in shapes]:
        raise ValueError(
            f"the weight {list(weight.shape)} is not packed for {depth} inputs in panels of {width}"
        )
