# mypy: allow-untyped-defs
"""Experts that follow any router: its top-k, and the grouped matmuls over choices that are given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compilation.ops import register_kernel
from model_executor.kernels.triton.layout import ceil_div
from model_executor.kernels.triton.moe import Routing, grouped_matmul
from model_executor.kernels.triton.quantized import quantized_grouped_matmul, require_unrounded

# One for each thread of four warps.
CHOICES_PER_PROGRAM = 128


@triton.jit(do_not_specialize=["ids", "count"])
def _list_choices_kernel(ids, counts, lists, count, EXPERTS: tl.constexpr, TILE: tl.constexpr):
    choices = tl.program_id(0) * TILE + tl.arange(0, TILE)
    exists = choices < count
    # A padding row may hold any id.
    experts = tl.minimum(tl.maximum(tl.load(ids + choices, exists, 0), 0), EXPERTS - 1)
    places = tl.atomic_add(counts + experts, 1, exists, sem="relaxed")
    tl.store(lists + places * EXPERTS + experts, choices, exists)


@register_kernel("top_k", "triton")
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Unlike in the reference, any index may win a tie."""
    return x.topk(k)


@register_kernel("routed_linear", "triton")
def routed_linear(
    x: Tensor,
    ids: Tensor,
    weight: Tensor,
    features: int,
    scales: Tensor | None = None,
    bits: int = 0,
    group: int = 0,
    quantize: bool = False,
) -> Tensor:
    require_unrounded(quantize)
    choices, experts = ids.numel(), len(weight)
    counts = ids.new_zeros(experts, dtype=torch.int32)
    lists = counts.new_empty(choices, experts)  # a token may name one expert several times
    _list_choices_kernel[(ceil_div(choices, CHOICES_PER_PROGRAM),)](
        ids.contiguous(), counts, lists, choices, EXPERTS=experts, TILE=CHOICES_PER_PROGRAM
    )
    rows, routing = x.flatten(0, 1).contiguous(), Routing(counts, lists, None, len(ids), choices)
    if scales is None:
        out = grouped_matmul(rows, routing, weight)
    else:
        out = quantized_grouped_matmul(rows, routing, weight, scales, features, bits, group)
    return out.view(*ids.shape, features)
