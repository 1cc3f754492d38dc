"""A linear layer, which may merge several of the checkpoint's, or keep only a shard of them."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.checkpoint import CheckpointError
from model_executor.formats.rounding import QuantizedMatrix, input_scales
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.matrix import MatrixFormat

# Widened to fp32, a slab of this many weights still sits in the processor's cache.
_SLAB_ELEMENTS = 1 << 20


class Source(NamedTuple):
    """One of the checkpoint's layers, as it goes into ours."""

    name: str
    out_features: int
    # Each range of its features that is kept, and where in our output that begins.
    spans: list[tuple[range, int]]


class Linear(WeightedLayer):
    """`out_features` is a size, or the sizes of the sibling layers to merge, by their checkpoint names.

    `parts` equal slices of the output are laid out so that a kernel can walk them side by side. A shard keeps
    only `rows` of the merged output, or `columns` of the input; of the latter, the first holds the bias.
    A scheme may give `balanced_parts` slices input scales of their own; each must lie within one source.
    """

    weight: nn.Parameter
    scales: nn.Parameter | None
    input_scales: nn.Parameter | None
    # Whether the checkpoint stores [inputs, outputs].
    transposed = False

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        context: BuildContext,
        *,
        bias: bool = False,
        parts: int = 1,
        balanced_parts: int = 0,
        rows: Sequence[range] | None = None,
        columns: range | None = None,
    ) -> None:
        super().__init__()
        self.merged = {} if isinstance(out_features, int) else dict(out_features)
        whole = out_features if isinstance(out_features, int) else sum(out_features.values())
        self.whole_shape = (whole, in_features)
        self.rows = list(rows or [range(whole)])
        self.columns = range(in_features) if columns is None else columns
        self.in_features, self.out_features = len(self.columns), sum(map(len, self.rows))
        self.parts, self.balanced_parts = parts, balanced_parts
        self.bias = context.parameter([self.out_features], context.activation_dtype) if bias else None

    def allocate(self, name: str, context: BuildContext) -> None:
        names = [name] if name == "lm_head" else [source.name for source in self.sources(name)]
        if len(schemes := set(map(context.scheme_of, names))) > 1:
            raise CheckpointError(f"{' and '.join(names)} run as one matmul, so they must be quantized alike")
        scheme, self.input_scales = schemes.pop(), None
        if scheme is not None and scheme.balanced and self.balanced_parts:
            self.parts = self.balanced_parts
            self.input_scales = context.parameter((self.parts, self.in_features), torch.float32)
        self.part_features = self.out_features // self.parts
        self.format = MatrixFormat(self.parts, self.part_features, self.columns, scheme)
        self.weight, self.scales = self.format.allocate(context)
        kernel = context.ops.kernel
        self.packed_linear = kernel("packed_linear") if context.ops.panel_width else None
        self.quantize_input = None
        if scheme is not None:
            self.quantized_linear, self.quantized_rows = kernel("quantized_linear"), kernel("quantized_rows")
            self.quantization = (scheme.bits, self.format.group)
            self.quantize_input = kernel("quantize_activations") if scheme.int8_activations else None
            # Only this op can round the rows anew for each part. Without it they stay as they are.
            rounds_by_part = scheme.int8_activations and context.ops.panel_width
            self.fused_linear = kernel("fused_linear") if rounds_by_part else None

    def forward(self, x: Tensor) -> Tensor:
        if self.input_scales is not None:
            return self._balanced(x)
        if self.scales is not None:
            rows = x if self.quantize_input is None else self.quantize_input(x)
            stored = (self.weight, self.scales, self.bias, self.part_features, *self.quantization)
            return self.quantized_linear(rows, *stored).to(x.dtype)
        if self.packed_linear is not None:
            return self.packed_linear(x, self.weight, self.bias, self.part_features)
        if self.weight.dtype == x.dtype:
            return F.linear(x, self.weight, self.bias)
        slabs = self.weight.split(max(1, _SLAB_ELEMENTS // self.in_features))
        out = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in slabs], dim=-1)
        return out if self.bias is None else out + self.bias

    def _balanced(self, x: Tensor) -> Tensor:
        weight, features, bias, scales = self.weight, self.part_features, self.bias, self.scales
        if self.fused_linear is None:
            return self.quantized_linear(
                x, weight, scales, bias, features, *self.quantization, self.input_scales
            )
        stored = (weight, features, bias, scales, *self.quantization)
        return self.fused_linear(x, *stored, quantize=True, input_scales=self.input_scales)

    def sources(self, name: str) -> Iterator[Source]:
        parent = name[: name.rfind(".") + 1]
        sizes = {parent + sibling: size for sibling, size in self.merged.items()}
        start = 0
        for source, size in (sizes or {name: self.whole_shape[0]}).items():
            spans, first = [], 0
            for rows in self.rows:
                low, high = max(rows.start, start), min(rows.stop, start + size)
                if low < high:
                    spans.append((range(low - start, high - start), first + low - rows.start))
                first += len(rows)
            yield Source(source, size, spans)
            start += size

    def targets(self, name: str, stored: Container[str]) -> Iterator[Target]:
        for source in self.sources(name):
            shape = (source.out_features, self.whole_shape[1])
            store = functools.partial(self._store_matrix, source)
            yield Target(f"{source.name}.weight", shape[::-1] if self.transposed else shape, store)
            if self.bias is not None:
                yield Target(f"{source.name}.bias", shape[:1], functools.partial(self._store_bias, source))

    def _store_matrix(self, source: Source, matrix: Tensor | QuantizedMatrix) -> None:
        if self.transposed:
            assert isinstance(matrix, Tensor)
            matrix = matrix.T
        if self.input_scales is not None:
            assert isinstance(matrix, Tensor)
            # From all of the source, so that they are the same however it is sharded.
            scales = input_scales(matrix := matrix.to(self.weight.device))
            matrix = matrix / scales
            for rows, first in source.spans:
                self.input_scales[first // self.part_features : (first + len(rows)) // self.part_features] = (
                    scales
                )
        for rows, first in source.spans:
            self.format.store(matrix, rows, first, self.weight, self.scales)

    def _store_bias(self, source: Source, bias: Tensor) -> None:
        assert self.bias is not None
        for rows, first in source.spans:
            self.bias[first : first + len(rows)] = 0 if self.columns.start else bias[rows.start : rows.stop]


class TransposedLinear(Linear):
    transposed = True
