"""A linear layer, which may merge several of the checkpoint's, or keep only a shard of them."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_executor.formats.base import MatrixShape
from model_executor.layers.context import BuildContext, Target, WeightedLayer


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
    A format may give `balanced_parts` slices input scales of their own; each must lie within one source.
    """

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

    def stored_names(self, name: str) -> list[str]:
        """Those by which its format is chosen."""
        return [name] if name == "lm_head" else [source.name for source in self.sources(name)]

    def allocate(self, name: str, context: BuildContext) -> None:
        shape = MatrixShape(self.out_features, self.columns, self.parts, self.balanced_parts)
        sizes = [sum(len(rows) for rows, _ in source.spans) for source in self.sources(name)]
        self.matrix = context.matrix(shape, self.stored_names(name), sizes)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x, self.bias)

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
            stored_shape = shape[::-1] if self.transposed else shape
            yield Target(f"{source.name}.weight", stored_shape, store, self.matrix.weight_limit)
            if self.bias is not None:
                store = functools.partial(self._store_bias, source)
                yield Target(f"{source.name}.bias", shape[:1], store, torch.finfo(self.bias.dtype).max)

    def _store_matrix(self, source: Source, matrix: Any) -> None:
        self.matrix.store(matrix.T if self.transposed else matrix, source.spans)

    def _store_bias(self, source: Source, bias: Tensor) -> None:
        assert self.bias is not None
        for rows, first in source.spans:
            self.bias[first : first + len(rows)] = 0 if self.columns.start else bias[rows.start : rows.stop]


class TransposedLinear(Linear):
    transposed = True
