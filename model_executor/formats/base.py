"""What a weight format has to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilation.ops import OpSet
from compilation.ops.bfloat import BFloatCoding
from model_executor.checkpoint import CheckpointError
from model_executor.kernels.cpu.tuning import Matmul


class BFloatKind(NamedTuple):
    """The bf16 matrices for which one measurement holds."""

    features: int
    depth: int
    default: BFloatCoding


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Where an engine keeps its weights, and which kernels read them."""

    ops: OpSet
    device: torch.device
    activation_dtype: torch.dtype
    weight_dtype: torch.dtype
    allocate: Callable[[Sequence[int], torch.dtype], Tensor]
    # False in a reference model, which reads the same weights but must not round what it multiplies them by.
    may_round_inputs: bool = True
    # For bf16 weights on the CPU kernels: the bits that each takes, and whether rows are rounded to bf16 too.
    bfloat_bits: int = 16
    multiplies_in_bfloat: bool = False
    # What -O3 has chosen in place of those two.
    bfloat_codings: Mapping[BFloatKind, BFloatCoding] = field(default_factory=dict)
    # For unquantized weights on the CPU kernels.
    multiplies_in_int16: bool = False

    def parameter(self, shape: Sequence[int], dtype: torch.dtype) -> nn.Parameter:
        parameter = nn.Parameter(self.allocate(shape, dtype), requires_grad=False)
        # Any other parameter is given the engine's device and type once the model is built.
        parameter.is_placed = True  # type: ignore[attr-defined]
        return parameter

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A buffer that is seldom written, and takes memory only where it is."""
        buffer = nn.Buffer(getattr(self.allocate, "reserve", self.allocate)(shape, dtype))
        buffer.is_reserve = True  # type: ignore[attr-defined]
        return buffer


class MatrixShape(NamedTuple):
    features: int
    # The inputs that this rank keeps, of those that the checkpoint has.
    columns: range
    # Equal slices of the features, which a kernel walks side by side.
    parts: int = 1
    # Equal slices that each lie within one of the checkpoint's matrices, and may be scaled by themselves.
    balanced_parts: int = 0
    # The number of experts, where each has such a matrix.
    stack: tuple[int, ...] = ()


# Ranges of a checkpoint's features, each with the place among ours where it begins.
Spans = Sequence[tuple[range, int]]


class Matrix(nn.Module):
    """A format: it allocates in `__init__`, and has `write`, `forward` (the matmul) and `rows`."""

    rounds_inputs = False
    # True of a format that has `mix` and `routed`, and whose `write` heeds `expert`.
    holds_experts = False
    # A weight of greater magnitude would overflow, and is refused.
    weight_limit = torch.finfo(torch.float32).max

    def __init__(self, shape: MatrixShape, storage: Storage) -> None:
        super().__init__()
        if shape.stack and not self.holds_experts:
            raise CheckpointError(f"the weight format {type(self).__name__} cannot hold experts")
        self.features, self.columns, self.depth = shape.features, shape.columns, len(shape.columns)
        self.stack = shape.stack

    @property
    def cache_key(self) -> str:
        """All that shapes the compiled code, beside the source and the sizes of the model."""
        return type(self).__qualname__

    def store(self, source: Any, spans: Spans, expert: tuple[int, ...] = ()) -> None:
        """Takes our part of a checkpoint's matrix [outputs, inputs]. It may be called again, to update."""
        for rows, first in spans:
            self.write(source[rows.start : rows.stop, self.columns.start : self.columns.stop], first, expert)

    def write(self, rows: Any, first: int, expert: tuple[int, ...]) -> None:
        """Encodes `rows` [count, depth] in place, as the features from `first` on."""
        raise NotImplementedError

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of some features, for an embedding that is tied to this matrix."""
        raise NotImplementedError

    def mix(self, x: Tensor, router_logits: Tensor, down: Any, *routing: Any) -> Tensor:
        """A mixture of experts, of which this has the gates and ups."""
        raise NotImplementedError

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        """The op `routed_linear`, for a stack of one part."""
        raise NotImplementedError

    def to_tune(self) -> Matmul | None:
        """For a format that runs through the CPU's `fused_linear`."""
        return None


# A `Matrix` class, or a value that makes matrices and equals another that makes the like.
Format = Callable[[MatrixShape, Storage], Matrix]
# Takes a layer's name without the checkpoint's prefix, as in "layers.0.mlp.up_proj" or "lm_head". The head
# has that name even if it is tied. None leaves the layer in floating point.
FormatOf = Callable[[str], Format | None]
