"""Dynamic sizes, and the proof that code compiled at one size is right at all of them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compilation import torch_internals
from compilation.errors import UnprovenGuardError

if TYPE_CHECKING:
    from sympy import Expr

_MOST_SIZES_TO_TRY = 2_000_000


@dataclass(frozen=True)
class Dim:
    """A size that changes between calls, and its inclusive bounds."""

    name: str
    low: int
    high: int
    # False for a size that is unknown when compiling, but then stays the same.
    per_step: bool = True


class SymbolicSizes:
    """One symbol for each dim, and fake tensors that use them. A dim with one value is a plain int."""

    def __init__(self, hints: Mapping[Dim, int]) -> None:
        self.fake_mode = torch_internals.new_fake_mode()
        self.sizes: dict[Dim, Any] = {
            dim: dim.low if dim.low == dim.high else torch_internals.new_size(self.fake_mode, dim.name, hint)
            for dim, hint in hints.items()
        }
        self.dims: dict[Expr, Dim] = {
            torch_internals.expression(size): dim for dim, size in self.sizes.items() if dim.low != dim.high
        }

    def fake(self, tensor: Tensor, dim: Dim | None = None) -> Tensor:
        """A real tensor's stand-in, with `dim` as its first size."""
        shape = tensor.shape if dim is None else (self.sizes[dim], *tensor.shape[1:])
        with self.fake_mode:
            return torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def translate(self, value: Any, source: "SymbolicSizes") -> Any:
        """A size or fake tensor of `source`, in terms of our dims of the same names."""
        by_name = {dim.name: size for dim, size in self.sizes.items()}
        symbols = {symbol: by_name[dim.name] for symbol, dim in source.dims.items()}

        def size(number: Any) -> Any:
            if not isinstance(number, torch.SymInt):
                return number
            return torch_internals.evaluate(torch_internals.expression(number), symbols)

        if not isinstance(value, Tensor):
            return size(value)
        shape, strides = [size(n) for n in value.shape], [size(n) for n in value.stride()]
        offset = size(value.storage_offset())
        with self.fake_mode:
            if isinstance(offset, int) and offset == 0:
                return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
            last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            storage = torch.empty(last + 1, dtype=value.dtype, device=value.device)
            return storage.as_strided(shape, strides, offset)

    def prove_guards(self, culprit: str, narrowed: Dim | None = None) -> None:
        """`narrowed` replaces the bounds of the dim of its name."""
        dims = {
            symbol: narrowed if narrowed and narrowed.name == dim.name else dim
            for symbol, dim in self.dims.items()
        }
        prove_guards(self.fake_mode, dims, culprit)


def prove_guards(fake_mode: Any, dims: Mapping["Expr", Dim], culprit: str) -> None:
    """The compiled code checks no guard when it runs, so each must hold for every size within the bounds."""
    import sympy

    named = {dim: sympy.Symbol(dim.name, integer=True, positive=True) for dim in dims.values()}
    renaming = {symbol: named[dim] for symbol, dim in dims.items()}
    for guard, place in torch_internals.shape_guards(fake_mode):
        formula = guard.xreplace(renaming)
        used = [dim for dim, symbol in named.items() if symbol in formula.free_symbols]
        if unproven := _why_unproven(formula, used, [named[dim] for dim in used]):
            problem, sizes = unproven
            raise UnprovenGuardError(
                f"Cannot compile one program for every size: {culprit} assumes {formula} (at {place}), "
                f"{problem}. Take the dependence on the size out, or use mode 1 (which keeps guards) or -O0.",
                sizes,
            )


def _why_unproven(
    formula: Any, dims: Sequence[Dim], symbols: Sequence["Expr"]
) -> tuple[str, dict[str, int]] | None:
    if len(symbols) < len(formula.free_symbols):
        return "which depends on more than the sizes of the inputs", {}
    bounds = {symbol: (dim.low, dim.high) for symbol, dim in zip(symbols, dims, strict=True)}
    if torch_internals.holds_by_bounds(formula, bounds):
        return None
    holds = torch_internals.as_function(formula, symbols)
    ranges = [range(dim.low, min(dim.high, dim.low + _MOST_SIZES_TO_TRY) + 1) for dim in dims]
    for sizes in itertools.islice(itertools.product(*ranges), _MOST_SIZES_TO_TRY):
        if not holds(*sizes):
            named = {dim.name: size for dim, size in zip(dims, sizes, strict=True)}
            return "which is false at " + ", ".join(f"{name}={size}" for name, size in named.items()), named
    too_many = math.prod(map(len, ranges)) > _MOST_SIZES_TO_TRY
    return ("which cannot be checked for them all", {}) if too_many else None


def is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous at every size. `is_contiguous` would assume that no dynamic size is 1."""
    sizes = tensor.shape
    return all(
        type_of(size) == 1 or type_of(stride) == type_of(math.prod(sizes[at + 1 :]))
        for at, (size, stride) in enumerate(zip(sizes, tensor.stride(), strict=True))
    )


def type_of(value: Any) -> Any:
    """Hashable, and equal for two traced values exactly if compiled code cannot tell them apart."""
    if isinstance(value, Tensor):
        return value.dtype, value.device, type_of((*value.shape, *value.stride(), value.storage_offset()))
    if isinstance(value, list | tuple):
        return tuple(map(type_of, value))
    return str(value) if isinstance(value, torch.SymInt) else value
