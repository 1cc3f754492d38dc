"""Estimates the bytes that a kernel must move and the arithmetic that it must do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilation.ops.bfloat import BFLOAT_BITS
from compilation.ops.packing import count_parts
from compilation.ops.quantized import BLOCK

_PACKED_MATMULS = ("quantized_linear", "fused_linear")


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
        case "paged_attention":
            return _attention_cost(args, step)
        case (
            "conv" | "scan"
        ):  # One slot is read and written, and a scan adds to it and queries it for each token.
            pool = args[3 if name.endswith("conv") else 6]
            flops = 4 * step.tokens * pool[0].numel() * name.endswith("scan")
            return Cost(everything - pool.nbytes + 2 * pool[0].nbytes, flops)
        case "encoder_attention":
            seen = min(step.tokens, 2 * args[7] - 1) if args[7] else step.tokens
            return Cost(everything, 4 * args[0].numel() * seen)
        case "mixture_of_experts":
            x, _, gate_up, down, top_k, *_ = args
            return _experts_cost(x, [gate_up, down], top_k, (gate_up.numel() + down.numel()) // len(down))
        case "quantized_experts":
            return _experts_cost(
                args[0],
                args[2:6:2] if args[7] in BFLOAT_BITS else args[2:6],
                args[9],
                3 * args[0].shape[1] * args[6],
            )
        case "routed_linear":
            x, ids, *stored = args
            stacks = [stack for stack in stored if isinstance(stack, Tensor)]
            read = _experts_read(stacks[:1] if stacks[0].dtype == torch.uint8 else stacks, ids.numel())
            return Cost(read + x.nbytes + tensors[-1].nbytes, 2 * tensors[-1].numel() * x.shape[2])
        case "table_rows" | "packed_rows" | "quantized_rows" | "embedding" | "index_select" | "index":
            return Cost(2 * tensors[-1].nbytes)
        case "rope_and_cache" | "write_kv_cache" | "rotary_embedding":
            return row_cost(tensors, step)
    return Cost(everything)


def row_cost(tensors: Sequence[Tensor], step: StepShape) -> Cost:
    """For a kernel that works token by token, and so touches only part of a table or a cache."""
    rows = [tensor.nbytes for tensor in tensors if tensor.shape[:1] == (step.tokens,)]
    return Cost(sum(min(tensor.nbytes, max(rows, default=tensor.nbytes)) for tensor in tensors))


def matmul_size(name: str, given: Mapping[str, Any]) -> tuple[int, int] | None:
    """The inputs and outputs of the weight, if the op is one of our matmuls. `given` are its arguments."""
    if name.partition("::")[2] not in _PACKED_MATMULS:
        return None
    x, features = given["x"], given["part_features"]
    return x.shape[1] * (1 if x.ndim == 2 else BLOCK), count_parts(given["weight"], features) * features


def matmul_cost(size: tuple[int, int], given: Mapping[str, Any], result: Tensor) -> Cost:
    """A row that is not needed is neither read nor multiplied, but its result is still written."""
    needed, total = given.get("needed"), len(result)
    rows = total if needed is None else int(needed[:total].sum())
    unread = ["needed", "slots", "down", "up"]  # the steps that are timed have no adapter
    unread += ["scales"] * (given.get("bits") == 12)  # few panels spill
    sizes = {name: x.nbytes for name, x in given.items() if isinstance(x, Tensor) and name not in unread}
    by_row = sizes.pop("x") + sizes.pop("residual", 0)
    return Cost(sum(sizes.values()) + by_row * rows // total + result.nbytes, 2 * rows * size[0] * size[1])


def _experts_read(stacks: Sequence[Tensor], picks: int) -> int:
    experts = len(stacks[0])
    return min(picks, experts) * sum(stack.nbytes for stack in stacks) // experts


def _experts_cost(x: Tensor, stacks: Sequence[Tensor], top_k: int, weights_of_one: int) -> Cost:
    picks = len(x) * top_k
    return Cost(_experts_read(stacks, picks) + 2 * x.nbytes, 2 * picks * weights_of_one)


def _attention_cost(args: Sequence[Any], step: StepShape) -> Cost:
    query, key_cache, value_cache, _, _, _, out, _, window, _ = args[:10]
    length, chunk = step.context + step.tokens, args[10] if len(args) > 10 else 0
    seen = [
        min(position % (chunk or length) + 1, window or length) for position in range(step.context, length)
    ]
    cached = (seen[0] + step.tokens - 1) * (key_cache[0, 0].nbytes + value_cache[0, 0].nbytes)
    return Cost(query.nbytes + out.nbytes + cached, 2 * sum(seen) * (query[0].numel() + out[0].numel()))
