"""`fused_linear` on a plain weight: one kernel for a few rows, and for more cuBLAS between the others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops import reference, register_kernel
from model_executor.kernels.triton import tiles
from model_executor.kernels.triton.activation import gated_activation
from model_executor.kernels.triton.layout import ceil_div, has_dependent_launch
from model_executor.kernels.triton.linear_kernels import linear_kernel
from model_executor.kernels.triton.norm import rms_norm

# The kernel is built for one row, and for up to 16.
ROW_TILES = (1, 16)


class Tiling(NamedTuple):
    features: int
    step: int
    warps: int
    stages: int


class Matmul(NamedTuple):
    """What the best tiling depends on."""

    rows: int
    dtype: torch.dtype
    # Of the result.
    features: int
    depth: int
    gated: bool

    @property
    def shape(self) -> tiles.Shape:
        return "gated_linear" if self.gated else "linear", *self[:-1]

    def default_tiling(self) -> Tiling:
        """Narrow, so that even a small matrix has a program for each multiprocessor."""
        if self.rows == 1:
            return Tiling(features=4 if self.gated else 8, step=512, warps=4, stages=3)
        if self.dtype == torch.float32:  # exact products bypass the tensor cores, and need more registers
            return Tiling(features=16, step=32, warps=4, stages=3)
        return Tiling(features=32, step=128 if self.gated else 256, warps=4, stages=3)

    def best_tiling(self, device: torch.device) -> Tiling | None:
        """None where cuBLAS was measured faster."""
        if (measured := tiles.find(device, self.shape)) is None:
            return self.default_tiling()
        return None if measured.tile is None else Tiling(*measured.tile)


class Fused(NamedTuple):
    """The work around the matmul, as the op's arguments of these names."""

    bias: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 0.0
    centered: bool = False
    norm_bias: Tensor | None = None
    activation: str = ""
    residual: Tensor | None = None


@register_kernel("fused_linear", "triton")
def fused_linear(
    x: Tensor,
    weight: Tensor,
    part_features: int,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    bits: int = 0,
    group: int = 0,
    norm: Tensor | None = None,
    eps: float = 0.0,
    centered: bool = False,
    norm_bias: Tensor | None = None,
    quantize: bool = False,
    activation: str = "",
    residual: Tensor | None = None,
    *others: Tensor | Sequence[int] | None,
) -> Tensor:
    if weight.ndim != 2 or quantize or any(each is not None for each in (scales, *others)):
        raise ValueError("the Triton fused_linear takes a plain weight, with a norm, activation and residual")
    fused = Fused(bias, norm, eps, centered, norm_bias, activation, residual)
    x, features = x if x.stride(1) == 1 else x.contiguous(), part_features if activation else len(weight)
    if rows := next((rows for rows in ROW_TILES if len(x) <= rows), None):
        matmul = Matmul(rows, x.dtype, features, x.shape[1], gated=features < len(weight))
        if tiling := matmul.best_tiling(x.device):
            return in_one_kernel(matmul, tiling, x, weight, fused)
    return around_cublas(features, x, weight, fused)


def in_one_kernel(matmul: Matmul, tiling: Tiling, x: Tensor, weight: Tensor, fused: Fused) -> Tensor:
    out = x.new_empty(len(x), matmul.features)
    dependent = has_dependent_launch(x.device)
    linear_kernel[(ceil_div(matmul.features, tiling.features),)](
        x,
        weight,
        fused.bias,
        fused.norm,
        fused.norm_bias,
        fused.residual,
        out,
        x.stride(0),
        0 if fused.residual is None else fused.residual.stride(0),
        len(x),
        fused.eps,
        FEATURES=matmul.features,
        DEPTH=matmul.depth,
        CENTERED=fused.centered,
        GATED=matmul.gated,
        ACTIVATION=fused.activation,
        ROWS=matmul.rows,
        TILE=tiling.features,
        STEP=tiling.step,
        STAGES=tiling.stages,
        DEPENDENT=dependent,
        num_warps=tiling.warps,
        launch_pdl=dependent,
    )
    return out


def around_cublas(features: int, x: Tensor, weight: Tensor, fused: Fused) -> Tensor:
    if fused.centered:
        x = F.layer_norm(x, x.shape[1:], fused.norm, fused.norm_bias, fused.eps)
    elif fused.norm is not None:
        x = rms_norm(x, fused.norm, fused.eps)
    out = F.linear(x, weight, fused.bias)
    if fused.activation:
        out = (gated_activation if features < len(weight) else reference.activate)(out, fused.activation)
    return out if fused.residual is None else out.add_(fused.residual)
