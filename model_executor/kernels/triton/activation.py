# mypy: allow-untyped-defs
"""The activation of a gated MLP, times its up projection."""

import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.layout import ELEMENTS_PER_PROGRAM, ceil_div


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        factor = tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.59... is 2 * sqrt(2 / pi)
        factor = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        x = tl.where(x < 0, 0.0, x)
        factor = x if ACTIVATION == "relu2" else 1.0
    return x * factor


@triton.jit
def _gated_activation_kernel(
    x, out, token_stride, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = features < WIDTH
    source = x + token * token_stride + features
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + features, activate(gate, ACTIVATION) * up, inside)


@register_kernel("gated_activation", "triton")
def gated_activation(x: Tensor, activation: str) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _gated_activation_kernel[tokens, ceil_div(width, ELEMENTS_PER_PROGRAM)](
        x, out, x.stride(0), WIDTH=width, ACTIVATION=activation, TILE=ELEMENTS_PER_PROGRAM
    )
    return out
