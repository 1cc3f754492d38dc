"""Weights as codes of 4 to 8 bits, with a scale for each group of inputs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from compilation.ops.packing import packed_shape, write_rows
from compilation.ops.quantized import BLOCK, Coding, count_blocks, count_words, to_words
from model_executor.formats.base import Matrix, MatrixShape, Spans, Storage
from model_executor.formats.codes import QuantizedMatrix
from model_executor.formats.rounding import LEAST_INPUT_SCALE, input_scales, quantize
from model_executor.kernels.cpu.tuning import Matmul

# For kernels that take floating-point weights as they come, but quantized ones in panels.
_PANEL_WIDTH = 32
# Packing passes over the codes several times, so it takes no more at once than a cache holds.
_SLAB_CODES = 1 << 20


@dataclass(frozen=True)
class Scheme:
    bits: int
    # Inputs that share a scale, or 0 for all of them.
    group: int
    scale_dtype: str
    # Whether the matmul's input may be rounded too: to FP8 if the weights are, and otherwise to int8.
    rounds_inputs: bool
    # Whether the layers that allow it get a scale for each input too.
    balanced: bool = False
    levels: str = "linear"
    scaling: str = "plain"
    # Not 0 if the inputs are reordered, and then equal only for equal orders.
    order: int = 0

    @property
    def coding(self) -> Coding:
        return Coding(self.bits, self.levels, self.scaling)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.scale_dtype)

    def __call__(self, shape: MatrixShape, storage: Storage) -> Matrix:
        if self.order:
            return ReorderedMatrix(shape, storage, replace(self, order=0))
        return (BalancedMatrix if self.balanced and shape.balanced_parts else IntegerMatrix)(
            shape, storage, self
        )


class IntegerMatrix(Matrix):
    """`compilation.ops.quantized` has the layout."""

    holds_experts = True

    def __init__(self, shape: MatrixShape, storage: Storage, scheme: Scheme) -> None:
        super().__init__(shape, storage)
        ops, self.scheme, self.bits = storage.ops, scheme, scheme.coding.number
        self.group = scheme.group or count_blocks(self.depth) * BLOCK
        self.part_features = shape.features // shape.parts

        def packed(depth: int, dtype: torch.dtype) -> nn.Parameter:
            size = packed_shape(shape.parts, self.part_features, depth, ops.panel_width or _PANEL_WIDTH)
            return storage.parameter((*shape.stack, *size), dtype)

        self.scales = packed(scheme.coding.count_scales(self.depth, self.group), scheme.dtype)
        self.weight = packed(count_words(self.depth, self.bits), torch.int32)
        # Refitting can make a 4-bit scale half as large again as a seventh of its group's largest weight.
        if scheme.scale_dtype in ("float16", "int16"):
            reach = 1 if scheme.scaling == "minimum" else 127 if scheme.bits == 8 else 4
            self.weight_limit = torch.finfo(torch.float16).max * reach
        self.is_fused = bool(ops.panel_width)
        # Only the CPU kernels round the rows of experts.
        self.rounds_inputs = (
            scheme.rounds_inputs and storage.may_round_inputs and (self.is_fused or not shape.stack)
        )
        self.rounds_to_int8 = self.rounds_inputs and scheme.levels != "e4m3"
        self.matmul_bits = scheme.coding._replace(
            fp8_rows=self.rounds_inputs and not self.rounds_to_int8
        ).number
        self.linear_op = ops.kernel("fused_linear" if self.is_fused else "quantized_linear")
        self.rounding_op, self.rows_op = ops.kernel("quantize_activations"), ops.kernel("quantized_rows")
        self.experts_op, self.ops = ops.kernel("quantized_experts"), ops

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self.scheme}"

    def write(self, rows: Tensor | QuantizedMatrix, first: int, expert: tuple[int, ...]) -> None:
        if isinstance(rows, Tensor):
            rows = quantize(rows.to(self.weight.device), self.bits, self.group, self.scales.dtype)
        width = self.weight.shape[-1]
        for start in range(0, len(rows.codes), step := max(1, _SLAB_CODES // (self.depth * width)) * width):
            words = to_words(rows.codes[start : start + step], self.bits)
            write_rows(words, self.weight[expert], first + start, self.part_features)
        write_rows(rows.scales, self.scales[expert], first, self.part_features)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(self.rounding_op(x) if self.rounds_to_int8 else x, bias).to(x.dtype)

    def _multiply(self, x: Tensor, bias: Tensor | None, **more: Any) -> Tensor:
        weight, scales, features = self.weight, self.scales, self.part_features
        stored = (weight, features, bias, scales) if self.is_fused else (weight, scales, bias, features)
        return self.linear_op(x, *stored, self.matmul_bits, self.group, **more)

    def rows(self, ids: Tensor) -> Tensor:
        return self.rows_op(self.weight, self.scales, ids, self.depth, self.bits, self.group)

    def mix(self, x: Tensor, router_logits: Tensor, down: Any, *routing: Any) -> Tensor:
        stored = (self.weight, self.scales, down.weight, down.scales, down.depth, self.bits)
        return self.experts_op(
            x, router_logits, *stored, self.group, *routing, down.bits, down.group, self.rounds_to_int8
        )

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.ops.kernel("routed_linear")(
            x, ids, self.weight, self.features, self.scales, self.bits, self.group, self.rounds_to_int8
        )

    def to_tune(self) -> Matmul:
        return Matmul(self.depth, self.weight, self.scales, self.bits, self.group, self.rounds_to_int8)


class ReorderedMatrix(IntegerMatrix):
    """For activation order, which scatters a group over the inputs. The rows are gathered to match."""

    holds_experts = False

    def __init__(self, shape: MatrixShape, storage: Storage, scheme: Scheme) -> None:
        super().__init__(shape, storage, scheme)
        self.order = nn.Buffer(torch.arange(self.depth, device=storage.device))

    def write(self, rows: Tensor | QuantizedMatrix, first: int, expert: tuple[int, ...]) -> None:
        if isinstance(rows, Tensor):
            rows = rows.index_select(1, self.order.to(rows.device))
        elif rows.order is not None:
            self.order.copy_(rows.order)
        super().write(rows, first, expert)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return super().forward(x.index_select(1, self.order), bias)

    def rows(self, ids: Tensor) -> Tensor:
        return super().rows(ids).index_select(1, self.order.argsort())


class BalancedMatrix(IntegerMatrix):
    """Each part has a scale for each input too; `rounding.input_scales` says why."""

    def __init__(self, shape: MatrixShape, storage: Storage, scheme: Scheme) -> None:
        super().__init__(shape._replace(parts=shape.balanced_parts), storage, scheme)
        self.input_scales = storage.parameter((shape.balanced_parts, self.depth), torch.float32)
        self.weight_limit *= LEAST_INPUT_SCALE

    def store(self, source: Tensor, spans: Spans, expert: tuple[int, ...] = ()) -> None:
        # From all of the source, so that they are the same however it is sharded.
        scales = input_scales(source := source.to(self.weight.device))
        for rows, first in spans:
            self.input_scales[first // self.part_features : (first + len(rows)) // self.part_features] = (
                scales
            )
        super().store(source / scales, spans, expert)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # Only the fused op can round the rows anew for each part. Without it they stay as they are.
        rounding = {"quantize": True} if self.rounds_inputs and self.is_fused else {}
        return self._multiply(x, bias, input_scales=self.input_scales, **rounding)
