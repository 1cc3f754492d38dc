"""Sizes in a trace, which may depend on the number of tokens."""

from typing import Any

import torch
from torch import Tensor

from compilation import torch_internals


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(
        value.node.expr.free_symbols
    )


def at_length(size: Any, tokens: int) -> Any:
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    formula = size.node.expr
    number = formula.xreplace(dict.fromkeys(formula.free_symbols, torch_internals.expression(tokens)))
    return int(number) if isinstance(size, torch.SymInt) else float(number)


def is_multiple_of_tokens(size: Any) -> bool:
    return size.node.expr.as_coeff_Mul()[1].is_Symbol


def token_axes(value: Any) -> list[int]:
    return (
        [axis for axis, size in enumerate(value.shape) if is_symbolic(size)]
        if isinstance(value, Tensor)
        else []
    )


def row_shape(value: Tensor) -> tuple[int, ...]:
    """What each token has of it."""
    return tuple(at_length(size, 1) for size in value.shape)
