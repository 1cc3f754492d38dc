"""bf16 weights for the CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from compilation.ops.bfloat import EXACT_GROUP, ROUNDING_GROUP, BFloatCoding, bfloat_shapes
from model_executor.formats.base import BFloatKind, Matrix, MatrixShape, Storage
from model_executor.kernels.cpu.packing import write_bfloat_rows
from model_executor.kernels.cpu.tuning import Matmul


class BFloatMatrix(Matrix):
    """`compilation.ops.bfloat` has the layouts."""

    holds_experts = True
    weight_limit = torch.finfo(torch.bfloat16).max

    def __init__(self, shape: MatrixShape, storage: Storage) -> None:
        super().__init__(shape, storage)
        ops, self.part_features = storage.ops, shape.features // shape.parts
        assert ops.panel_width
        group = ROUNDING_GROUP if storage.multiplies_in_bfloat else EXACT_GROUP
        self.kind = kind = BFloatKind(shape.features, self.depth, BFloatCoding(storage.bfloat_bits, group))
        self.bits, group = storage.bfloat_codings.get(kind, kind.default)
        self.group = group if storage.may_round_inputs else EXACT_GROUP
        self.rounds_inputs = self.group != EXACT_GROUP
        size, *spill = bfloat_shapes(shape.parts, self.part_features, self.depth, ops.panel_width, self.bits)
        self.weight = storage.parameter((*shape.stack, *size), torch.uint8)
        self.spill = storage.reserve((*shape.stack, *spill[0]), torch.uint8) if spill else None
        self.linear_op, self.rows_op = ops.kernel("fused_linear"), ops.kernel("quantized_rows")
        self.experts_op, self.routed_op = ops.kernel("quantized_experts"), ops.kernel("routed_linear")

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self.bits} {self.group}"

    def write(self, rows: Tensor, first: int, expert: tuple[int, ...]) -> None:
        spill = None if self.spill is None else self.spill[expert]
        write_bfloat_rows(rows, self.weight[expert], spill, first, self.part_features)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.linear_op(x, self.weight, self.part_features, bias, self.spill, self.bits, self.group)

    def rows(self, ids: Tensor) -> Tensor:
        return self.rows_op(self.weight, self.spill, ids, self.depth, self.bits, self.group)

    def mix(self, x: Tensor, router_logits: Tensor, down: Any, *routing: Any) -> Tensor:
        stored = (self.weight, self.spill, down.weight, down.spill, down.depth, self.bits, self.group)
        return self.experts_op(x, router_logits, *stored, *routing, down.bits, down.group)

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.routed_op(x, ids, self.weight, self.features, self.spill, self.bits, self.group)

    def to_tune(self) -> Matmul:
        return Matmul(self.depth, self.weight, self.spill, self.bits, self.group)
