"""A linear layer, which may merge several of the checkpoint's."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops.packing import pack_weight, packed_shape
from model_executor.layers.context import BuildContext, WeightedLayer, Weights

# Widened to fp32, a slab of this many weights still sits in the processor's cache.
_SLAB_ELEMENTS = 1 << 20


class Linear(WeightedLayer):
    """`out_features` is a size, or the sizes of the sibling layers to merge, by their checkpoint names.

    `parts` equal slices of the output are laid out so that a kernel can walk them side by side.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        context: BuildContext,
        *,
        bias: bool = False,
        parts: int = 1,
    ) -> None:
        super().__init__()
        self.merged = {} if isinstance(out_features, int) else dict(out_features)
        self.in_features = in_features
        self.out_features = out_features if isinstance(out_features, int) else sum(out_features.values())
        self.part_features = self.out_features // parts
        self.packed_linear = context.ops.kernel("packed_linear") if context.ops.panel_width else None
        shape = matrix_shape(parts, self.part_features, in_features, context)
        self.weight = context.parameter(shape, context.weight_dtype)
        self.bias = context.parameter([self.out_features], context.activation_dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed_linear is not None:
            return self.packed_linear(x, self.weight, self.bias, self.part_features)
        if self.weight.dtype == x.dtype:
            return F.linear(x, self.weight, self.bias)
        slabs = self.weight.split(max(1, _SLAB_ELEMENTS // self.in_features))
        out = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in slabs], dim=-1)
        return out if self.bias is None else out + self.bias

    def load(self, weights: Weights, name: str) -> None:
        parent = name[: name.rfind(".") + 1]
        sources = {parent + sibling: size for sibling, size in self.merged.items()} or {
            name: self.out_features
        }
        matrices = [self.read_matrix(weights, f"{source}.weight", size) for source, size in sources.items()]
        store_matrix(torch.cat(matrices) if len(matrices) > 1 else matrices[0], self.weight)
        if self.bias is not None:
            self.bias.copy_(
                torch.cat([weights.get(f"{source}.bias", (size,)) for source, size in sources.items()])
            )

    def read_matrix(self, weights: Weights, name: str, out_features: int) -> Tensor:
        return weights.get(name, (out_features, self.in_features))


class TransposedLinear(Linear):
    """For a checkpoint that stores its matrices as [inputs, outputs]."""

    def read_matrix(self, weights: Weights, name: str, out_features: int) -> Tensor:
        return weights.get(name, (self.in_features, out_features)).T


def matrix_shape(parts: int, part_features: int, in_features: int, context: BuildContext) -> tuple[int, ...]:
    """The shape in which this engine's kernels want a weight."""
    if width := context.ops.panel_width:
        return packed_shape(parts, part_features, in_features, width)
    return parts * part_features, in_features


def store_matrix(matrix: Tensor, weight: Tensor) -> None:
    """Writes [outputs, inputs] into a weight of `matrix_shape`."""
    if weight.ndim == 2:
        weight.copy_(matrix)
    else:
        pack_weight(matrix, weight)
