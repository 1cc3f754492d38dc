"""Weights in 16-bit integers, for matmuls on the CPU that are limited by arithmetic and not by memory."""

import torch
from torch import Tensor

from compilation.ops.int16 import GROUP, INT16_BITS, int16_shapes, to_int16
from compilation.ops.packing import write_rows
from model_executor.formats.base import Matrix, MatrixShape, Storage
from model_executor.kernels.cpu.tuning import Matmul


class Int16Matrix(Matrix):
    """`compilation.ops.int16` has the layout."""

    # A group's squares must sum in fp32.
    weight_limit = 1e18

    def __init__(self, shape: MatrixShape, storage: Storage) -> None:
        super().__init__(shape, storage)
        ops, self.part_features = storage.ops, shape.features // shape.parts
        assert ops.panel_width
        self.rounds_inputs = storage.may_round_inputs
        self.group = GROUP if self.rounds_inputs else 1
        words, scales = int16_shapes(shape.parts, self.part_features, self.depth, ops.panel_width)
        self.weight, self.scales = (
            storage.parameter(words, torch.int32),
            storage.parameter(scales, torch.float32),
        )
        self.linear_op = ops.kernel("fused_linear")

    def write(self, rows: Tensor, first: int, expert: tuple[int, ...]) -> None:
        for encoded, packed in zip(to_int16(rows), (self.weight, self.scales), strict=True):
            write_rows(encoded, packed, first, self.part_features)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.linear_op(x, self.weight, self.part_features, bias, self.scales, INT16_BITS, self.group)

    def to_tune(self) -> Matmul:
        return Matmul(self.depth, self.weight, self.scales, INT16_BITS, self.group)
