"""Estimates the bytes that a kernel must move and the arithmetic that it must do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from compilation.ops.quantized import BLOCK


class StepShape(NamedTuple):
    """One sequence: its new tokens, and those before them in the cache."""

    tokens: int
    context: int


class Cost(NamedTuple):
    bytes: int
    # Of matrix products only; the rest is small beside the memory that it touches.
    flops: int = 0


def op_cost(name: str, args: Sequence[Any], tensors: Sequence[Tensor], step: StepShape) -> Cost:
    """`name` is as in aten::mm, and `tensors` are all of the op's inputs and results."""
    everything = sum(tensor.nbytes for tensor in tensors)
    match name.partition("::")[2]:
        case "mm" | "bmm" | "addmm" | "baddbmm":
            left, right = args[-2:]
            return Cost(everything, 2 * left.numel() * right.shape[-1])
        case "packed_linear" | "packed_gated_linear":
            return _matmul_cost(args[0], args[1], args[3], everything)
        case "fused_linear":
            return _matmul_cost(args[0], args[1], args[2], everything)
        case "quantized_linear":
            return _matmul_cost(args[0], args[1], args[4], everything)
        case "paged_attention":
            return _attention_cost(args[0], args[1], args[8], step)
        case "mixture_of_experts":
            x, _, gate_up, down, top_k, *_ = args
            picks = len(x) * top_k
            weights = min(picks, len(down)) * (gate_up.nbytes + down.nbytes) // len(down)
            return Cost(weights + 2 * x.nbytes, 2 * picks * (gate_up.numel() + down.numel()) // len(down))
        case "packed_rows" | "quantized_rows" | "embedding" | "index_select" | "index":
            return Cost(2 * tensors[-1].nbytes)
        case "rope_and_cache" | "write_kv_cache" | "rotary_embedding":
            return row_cost(tensors, step)
    return Cost(everything)


def row_cost(tensors: Sequence[Tensor], step: StepShape) -> Cost:
    """For a kernel that works token by token, and so touches only part of a table or a cache."""
    rows = [tensor.nbytes for tensor in tensors if tensor.shape[:1] == (step.tokens,)]
    return Cost(sum(min(tensor.nbytes, max(rows, default=tensor.nbytes)) for tensor in tensors))


def _matmul_cost(x: Tensor, weight: Tensor, part_features: int, moved: int) -> Cost:
    inputs = x.numel() if x.ndim == 2 else x.shape[0] * x.shape[1] * BLOCK
    return Cost(moved, 2 * inputs * len(weight) * part_features)


def _attention_cost(query: Tensor, key_cache: Tensor, window: int, step: StepShape) -> Cost:
    length = step.context + step.tokens
    window = window or length
    pairs = sum(min(position + 1, window) for position in range(step.context, length))
    keys = min(length, window + step.tokens - 1)
    key_bytes = key_cache.shape[2] * key_cache.shape[3] * key_cache.element_size()
    return Cost(2 * (query.nbytes + keys * key_bytes), 4 * pairs * query.shape[1] * query.shape[2])
