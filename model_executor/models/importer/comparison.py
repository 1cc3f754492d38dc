"""Checks a finished program against the model's own eager code, which tests what the proof takes on trust."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compilation.torch_internals import OpInterceptor
from model_executor.models.importer import raised
from model_executor.models.importer.origins import Refusal
from model_executor.models.importer.program import Program, evaluate
from model_executor.models.importer.tracing import run_model

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_TOKENS, _INPUTS_READ, _TOLERANCE = 12, 64, 2e-3
# Rounding may tip a router's near tie on one set of weights, but hardly on three.
_TRIES = 3


def require_same_logits(
    model: nn.Module, tensors: Mapping[str, Tensor], program: Program, context: int, mode: str | None = None
) -> None:
    """On made-up weights, which take neither the memory nor the time of real ones.

    `mode` is how a classifier pools.
    """
    errors = []
    for seed in range(_TRIES):
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(max(31 * sum(x.shape) for x in tensors.values()) + 1024, generator=generator)
        weights = {name: _made_up(name, x, noise) if x.is_meta else x.clone() for name, x in tensors.items()}
        vocab_size = model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
        token_ids = torch.randint(vocab_size, (min(_TOKENS, context),), generator=generator)
        with _SparseProducts(noise):
            known = {program.token_ids: token_ids, program.positions: torch.arange(len(token_ids))}
            expected = run_model(model, weights, token_ids)
            if mode is not None:
                (seam,) = program.calls(raised.pooled)
                hidden = evaluate(seam, known, weights)
                pooled = {"cls": hidden[:1], "lasttoken": hidden[-1:]}.get(mode, hidden.mean(0)[None])
                known = {seam: pooled, program.positions: torch.arange(1)}
            actual = evaluate(program.result, known, weights)
        errors.append(float((actual - expected).abs().max() / (1 if mode else expected.std())))
        if errors[-1] <= _TOLERANCE:
            return
    raise Refusal(
        f"its eager code and its trace give logits that differ by {min(errors):.1e} of their spread"
    )


def _made_up(name: str, like: Tensor, noise: Tensor) -> Tensor:
    """Its rows overlap in memory."""
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    strides = [(1, 7, 19, 31)[min(dim, 3)] for dim in reversed(range(like.ndim))]
    return noise.as_strided(like.shape, strides, zlib.crc32(name.encode()) % 1024)


class _SparseProducts(OpInterceptor):
    """A product with a weight reads only some of its inputs, and is scaled to keep their magnitude."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._address = noise.untyped_storage().data_ptr()

    def intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op not in _PRODUCTS or all(x.untyped_storage().data_ptr() != self._address for x in args[-2:]):
            return op(*args, **kwargs)
        *added, left, right = args
        read = torch.linspace(0, left.shape[-1] - 1, min(left.shape[-1], _INPUTS_READ)).long()
        return op(*added, left[..., read] / math.sqrt(len(read)), right[..., read, :], **kwargs)
