"""How a layer keeps a matrix in memory: plain, packed into panels, or quantized and packed."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from compilation.ops.packing import packed_shape, write_rows
from compilation.ops.quantized import BLOCK, count_blocks, count_words, to_words
from model_executor.checkpoint import CheckpointError
from model_executor.formats.rounding import QuantizedMatrix, quantize
from model_executor.formats.scheme import Scheme
from model_executor.layers.context import BuildContext

# For kernels that take floating-point weights as they come, but quantized ones in panels.
_QUANTIZED_PANEL_WIDTH = 32


@dataclass(frozen=True)
class MatrixFormat:
    """`parts` equal slices of the output features are laid out for a kernel to walk side by side."""

    parts: int
    part_features: int
    # The inputs that are kept, of those that the checkpoint has.
    columns: range
    scheme: Scheme | None

    @property
    def group(self) -> int:
        assert self.scheme is not None
        return self.scheme.group or count_blocks(len(self.columns)) * BLOCK

    def allocate(self, context: BuildContext, *stack: int) -> tuple[nn.Parameter, nn.Parameter | None]:
        """The weight, and its scales if it is quantized."""
        depth, width = len(self.columns), context.ops.panel_width

        def packed(depth: int, dtype: torch.dtype) -> nn.Parameter:
            shape = packed_shape(self.parts, self.part_features, depth, width or _QUANTIZED_PANEL_WIDTH)
            return context.parameter((*stack, *shape), dtype)

        if self.scheme is not None:
            scales = packed(-(-depth // self.group), getattr(torch, self.scheme.scale_dtype))
            return packed(count_words(depth, self.scheme.bits), torch.int32), scales
        if width:
            return packed(depth, context.weight_dtype), None
        return context.parameter((*stack, self.parts * self.part_features, depth), context.weight_dtype), None

    def store(
        self, matrix: Tensor | QuantizedMatrix, rows: range, first: int, weight: Tensor, scales: Tensor | None
    ) -> None:
        """Writes `rows` of the checkpoint's [outputs, inputs] as the features from `first` on."""
        kept = slice(rows.start, rows.stop), slice(self.columns.start, self.columns.stop)
        if self.scheme is None:
            assert isinstance(matrix, Tensor)
            if weight.ndim == 2:
                weight[first : first + len(rows)].copy_(matrix[kept])
            else:
                write_rows(matrix[kept], weight, first, self.part_features)
            return
        assert scales is not None
        if isinstance(matrix, Tensor):
            matrix = quantize(matrix[kept].to(weight.device), self.scheme, self.group)
        else:
            matrix = QuantizedMatrix(matrix.codes[kept], self._scales_of(matrix)[kept[0]], self.group)
        write_rows(to_words(matrix.codes, self.scheme.bits), weight, first, self.part_features)
        write_rows(matrix.scales, scales, first, self.part_features)

    def _scales_of(self, matrix: QuantizedMatrix) -> Tensor:
        if matrix.scales.shape[1] == 1:
            return matrix.scales
        if self.columns.start % matrix.group:
            raise CheckpointError(
                f"tensor_parallel_size cuts a matrix at input {self.columns.start}, inside one of the "
                f"checkpoint's groups of {matrix.group}; use fewer ranks"
            )
        return matrix.scales[:, self.columns.start // matrix.group : -(-self.columns.stop // matrix.group)]
