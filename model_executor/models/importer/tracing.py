"""Traces a model on one whole sequence of any length, down to ATen ops and seams that write nothing."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilation import torch_internals
from model_executor.models.importer.origins import OriginRecorder, Refusal
from model_executor.models.importer.seams import Seams
from model_executor.models.importer.transformers_internals import seams_installed

aten = torch.ops.aten
# A prime, which no size of a model is taken for.
_TRACED_TOKENS = 23


@dataclass
class Trace:
    """The graph's inputs are the token ids, and then `tensors`."""

    module: fx.GraphModule
    # Those that a checkpoint holds are on the meta device.
    tensors: dict[str, Tensor]
    predicates: list[Callable[..., Tensor]]
    source_files: set[str]


def run_model(model: nn.Module, tensors: dict[str, Tensor], token_ids: Tensor) -> Tensor:
    inputs = {"input_ids": token_ids[None], "use_cache": False}
    output = torch.func.functional_call(model, tensors, (), inputs, tie_weights=False)
    return (output.logits if hasattr(output, "logits") else output.last_hidden_state)[0]


def trace(model: nn.Module, context: int) -> Trace:
    """Refuses a model that takes another path at any length up to `context`."""
    tensors = dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )
    fake_mode, seams = torch_internals.new_fake_mode(), Seams()
    tokens = torch_internals.new_size(fake_mode, "tokens", min(_TRACED_TOKENS, context), least=2)
    symbol, recorder = torch_internals.expression(tokens), OriginRecorder(model)
    # The last token is never fed back.
    check = functools.cache(lambda guard: _require_no_branch(guard, symbol, context - 1))
    # At once, so that the error has the line, and a loop over the tokens is not unrolled first.
    torch_internals.watch_guards(fake_mode, check)
    with fake_mode:
        inputs = [
            torch.empty(tokens, dtype=torch.int64),
            *(torch.empty(x.shape, dtype=x.dtype) for x in tensors.values()),
        ]

    def forward(token_ids: Tensor, *values: Tensor) -> Tensor:
        with recorder:
            return run_model(model, dict(zip(tensors, values, strict=True)), token_ids)

    try:
        with seams_installed(model, seams), recorder.following_calls(), sdpa_kernel(SDPBackend.MATH):
            module = torch_internals.to_aten(
                torch_internals.without_writes(forward), inputs, fake_mode, _DECOMPOSITIONS
            )
    except Exception as error:  # The model's code may raise anything.
        place = recorder.locate(reversed(list(traceback.walk_tb(error.__traceback__))))
        reason = str(error).partition("\n")[0][:300]
        if not isinstance(error, Refusal):
            reason = f"it cannot be traced without data ({type(error).__name__}: {reason})"
        raise Refusal(f"{reason}, at {place}") from error
    for guard, _ in torch_internals.shape_guards(fake_mode):
        check(guard)
    return Trace(module, tensors, seams.predicates, recorder.files)


def _require_no_branch(guard: Any, symbol: Any, context: int) -> None:
    if guard.free_symbols - {symbol}:
        raise Refusal(f"a size depends on the values of tokens ({guard})")
    if not torch_internals.holds_by_bounds(guard, {symbol: (2, context)}):
        holds = torch_internals.as_function(guard, [symbol])
        if length := next((length for length in range(2, context + 1) if not holds(length)), None):
            condition = str(guard).replace(str(symbol), "tokens")
            raise Refusal(f"it takes another path for {length} tokens, where {condition} is false")


def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    if not isinstance(sizes, list | tuple):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dims = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(dims, keepdim=True))
    out = centred * (factor := (centred.square().mean(dims, keepdim=True) + eps).rsqrt())
    out = out if weight is None else out * weight
    return out if bias is None else out + bias, mean, factor


def _added_product(term: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left @ right if alpha == 1 else left @ right * alpha
    return product + (term if beta == 1 else term * beta) if beta else product


def _masked_put(x: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool = False) -> Any:
    if len(indices) > 1 or indices[0].dtype != torch.bool or values.ndim or accumulate:
        return NotImplemented
    return torch.where(indices[0][(..., *[None] * (x.ndim - indices[0].ndim))], values.to(x.dtype), x)


# So that the proof needs rules for fewer ops.
_DECOMPOSITIONS = {
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    aten.stack.default: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    aten.native_layer_norm.default: _layer_norm,
    aten.index_put.default: _masked_put,
    aten.addmm.default: _added_product,
    aten.baddbmm.default: _added_product,
    aten.copy.default: lambda target, source, *_: source.to(target.dtype).expand(target.shape).contiguous(),
    aten.select_scatter.default: lambda x, part, dim, at: x.slice_scatter(
        part.unsqueeze(dim), dim, at % x.shape[dim], at % x.shape[dim] + 1
    ),
}
