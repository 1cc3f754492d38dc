"""Weights in floating point."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.packing import packed_shape, write_rows
from model_executor.formats.base import Matrix, MatrixShape, Storage
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.formats.int16 import Int16Matrix
from model_executor.kernels.cpu.tuning import Matmul

# Widened to fp32, a slab of this many weights still sits in the processor's cache.
_SLAB_ELEMENTS = 1 << 20


def float_matrix(shape: MatrixShape, storage: Storage) -> Matrix:
    if not storage.ops.panel_width:
        return PlainMatrix(shape, storage)
    if storage.multiplies_in_int16 and not shape.stack:
        return Int16Matrix(shape, storage)
    return (BFloatMatrix if storage.weight_dtype == torch.bfloat16 else PackedMatrix)(shape, storage)


class _FloatMatrix(Matrix):
    holds_experts = True

    def __init__(self, shape: MatrixShape, storage: Storage, size: tuple[int, ...]) -> None:
        super().__init__(shape, storage)
        self.weight = storage.parameter((*shape.stack, *size), storage.weight_dtype)
        self.weight_limit = torch.finfo(storage.weight_dtype).max
        self.experts_op = storage.ops.kernel("mixture_of_experts")
        self.ops = storage.ops

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self.weight.dtype}"

    def mix(self, x: Tensor, router_logits: Tensor, down: Any, *routing: Any) -> Tensor:
        return self.experts_op(x, router_logits, self.weight, down.weight, *routing)

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.ops.kernel("routed_linear")(x, ids, self.weight, self.features)


class PlainMatrix(_FloatMatrix):
    """As the checkpoint has it, for torch's own matmul, or if `is_fused` for the Triton `fused_linear`."""

    is_fused = False

    def __init__(self, shape: MatrixShape, storage: Storage) -> None:
        super().__init__(shape, storage, (shape.features, len(shape.columns)))
        self.parts = shape.parts
        self.linear_op = storage.ops.kernel("fused_linear") if storage.ops.backend == "triton" else None

    @property
    def cache_key(self) -> str:
        return super().cache_key + " fused" * self.is_fused

    def write(self, rows: Tensor, first: int, expert: tuple[int, ...]) -> None:
        self.weight[expert][first : first + len(rows)].copy_(rows)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_fused and self.linear_op is not None:
            return self.linear_op(x, self.weight, self.features // self.parts, bias)
        if self.weight.dtype == x.dtype:
            return F.linear(x, self.weight, bias)
        slabs = self.weight.split(max(1, _SLAB_ELEMENTS // self.depth))
        out = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in slabs], dim=-1)
        return out if bias is None else out + bias

    def rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class PackedMatrix(_FloatMatrix):
    """In the panels of `compilation.ops.packing`, for the CPU kernels."""

    def __init__(self, shape: MatrixShape, storage: Storage) -> None:
        part_features, ops = shape.features // shape.parts, storage.ops
        assert ops.panel_width
        size = packed_shape(shape.parts, part_features, len(shape.columns), ops.panel_width)
        super().__init__(shape, storage, size)
        self.part_features = part_features
        self.linear_op, self.rows_op = ops.kernel("fused_linear"), ops.kernel("packed_rows")

    def write(self, rows: Tensor, first: int, expert: tuple[int, ...]) -> None:
        write_rows(rows, self.weight[expert], first, self.part_features)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.linear_op(x, self.weight, self.part_features, bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self.rows_op(self.weight, ids)

    def to_tune(self) -> Matmul:
        return Matmul(self.depth, self.weight)
