"""Weights as 8-bit or 4-bit codes, with a scale for each group of inputs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from compilation.ops.packing import packed_shape, write_rows
from compilation.ops.quantized import BLOCK, count_blocks, count_words, to_words
from model_executor.formats.base import Matrix, MatrixShape, Spans, Storage
from model_executor.formats.rounding import LEAST_INPUT_SCALE, QuantizedMatrix, input_scales, quantize
from model_executor.kernels.cpu.tuning import Matmul

# For kernels that take floating-point weights as they come, but quantized ones in panels.
_PANEL_WIDTH = 32


@dataclass(frozen=True)
class Scheme:
    bits: Literal[4, 8]
    # Inputs that share a scale: a multiple of 32, or 0 for all of them.
    group: int
    scale_dtype: Literal["float16", "float32"]
    # Whether the matmul's input may be rounded to int8 too.
    int8_activations: bool
    # Whether the layers that allow it get a scale for each input too.
    balanced: bool = False

    def __call__(self, shape: MatrixShape, storage: Storage) -> Matrix:
        return (BalancedMatrix if self.balanced and shape.balanced_parts else IntegerMatrix)(
            shape, storage, self
        )


class IntegerMatrix(Matrix):
    """`compilation.ops.quantized` has the layout."""

    holds_experts = True

    def __init__(self, shape: MatrixShape, storage: Storage, scheme: Scheme) -> None:
        super().__init__(shape, storage)
        ops, self.scheme, self.bits = storage.ops, scheme, scheme.bits
        self.group = scheme.group or count_blocks(self.depth) * BLOCK
        self.part_features = shape.features // shape.parts

        def packed(depth: int, dtype: torch.dtype) -> nn.Parameter:
            size = packed_shape(shape.parts, self.part_features, depth, ops.panel_width or _PANEL_WIDTH)
            return storage.parameter((*shape.stack, *size), dtype)

        self.scales = packed(-(-self.depth // self.group), getattr(torch, scheme.scale_dtype))
        self.weight = packed(count_words(self.depth, self.bits), torch.int32)
        # Refitting can make a 4-bit scale half as large again as a seventh of its group's largest weight.
        self.weight_limit = min(
            self.weight_limit, torch.finfo(self.scales.dtype).max * (127 if self.bits == 8 else 4)
        )
        self.rounds_inputs = scheme.int8_activations and storage.may_round_inputs and not shape.stack
        self.is_fused = bool(ops.panel_width)
        self.linear_op = ops.kernel("fused_linear" if self.is_fused else "quantized_linear")
        self.rounding_op, self.rows_op = ops.kernel("quantize_activations"), ops.kernel("quantized_rows")
        self.experts_op, self.ops = ops.kernel("quantized_experts"), ops

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self.scheme}"

    def write(self, rows: Tensor | QuantizedMatrix, first: int, expert: tuple[int, ...]) -> None:
        if isinstance(rows, Tensor):
            rows = quantize(rows.to(self.weight.device), self.bits, self.group, self.scales.dtype)
        write_rows(to_words(rows.codes, self.bits), self.weight[expert], first, self.part_features)
        write_rows(rows.scales, self.scales[expert], first, self.part_features)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(self.rounding_op(x) if self.rounds_inputs else x, bias).to(x.dtype)

    def _multiply(self, x: Tensor, bias: Tensor | None, **more: Any) -> Tensor:
        weight, scales, features = self.weight, self.scales, self.part_features
        stored = (weight, features, bias, scales) if self.is_fused else (weight, scales, bias, features)
        return self.linear_op(x, *stored, self.bits, self.group, **more)

    def rows(self, ids: Tensor) -> Tensor:
        return self.rows_op(self.weight, self.scales, ids, self.depth, self.bits, self.group)

    def mix(self, x: Tensor, router_logits: Tensor, down: Any, *routing: Any) -> Tensor:
        stored = (self.weight, self.scales, down.weight, down.scales, down.depth, self.bits)
        return self.experts_op(x, router_logits, *stored, max(self.group, down.group), *routing)

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.ops.kernel("routed_linear")(
            x, ids, self.weight, self.features, self.scales, self.bits, self.group
        )

    def to_tune(self) -> Matmul:
        return Matmul(self.depth, self.weight, self.scales, self.bits, self.group, self.rounds_inputs)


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
