"""The `cpu` overload of each op that reads packed weights."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.packing import packed_shape
from compilation.ops.quantized import BLOCK, SCALE_BYTES, count_blocks, count_words
from model_executor.kernels.cpu.arguments import ACTIVATIONS, DTYPES, dense, result, strided
from model_executor.kernels.cpu.library import kernels, panel_width
from model_executor.kernels.cpu.lora import adapter_arguments

# The codes of matmul.h.
_FLOAT_INPUT, _ROUND_INPUT, _ROUNDED_INPUT = range(3)


class Tuning(NamedTuple):
    """As in matmul.h."""

    streams: int = 4
    prefetch_bytes: int = 1024
    block_rows: int = 96
    slice: int = 1024
    widen_rows: int = 1 << 30


_DEFAULT_TUNING = Tuning()


def _require_packed(
    weight: Tensor, scales: Tensor | None, shape: Sequence[int], bits: int = 0, group: int = 0
) -> None:
    """`shape` is any stacked sizes, then the parts, the features of one, and the inputs."""
    (*stacked, parts, features, depth), width = shape, panel_width()
    if scales is None:
        fits = weight.is_floating_point() and bits == 0
        depths = [(weight, depth)]
    else:
        fits = weight.dtype == torch.int32 and scales.dtype in (torch.float16, torch.float32)
        fits = fits and bits in (4, 8) and group > 0 and group % BLOCK == 0
        depths = [(weight, count_words(depth, bits)), (scales, -(-depth // max(group, 1)))]
    for tensor, stored in depths:
        expected = (*stacked, *packed_shape(parts, features, stored, width))
        if not fits or tensor.shape != expected or not tensor.is_contiguous():
            raise ValueError(
                f"the weight {list(weight.shape)} is not packed for {depth} inputs in panels of {width}"
            )


@register_kernel("fused_linear", "cpu", recordable=True)
def fused_linear(
    x: Tensor,
    weight: Tensor,
    part_features: int,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    bits: int = 0,
    group: int = 0,
    norm: Tensor | None = None,
    eps: float = 0.0,
    centered: bool = False,
    norm_bias: Tensor | None = None,
    quantize: bool = False,
    activation: str = "",
    residual: Tensor | None = None,
    needed: Tensor | None = None,
    tuning: Sequence[int] | None = None,
    input_scales: Tensor | None = None,
    slots: Tensor | None = None,
    ranks: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    widths: Sequence[int] | None = None,
) -> Tensor:
    gated = bool(activation) and weight.shape[0] > 1
    rows, parts = x.shape[0], 2 if gated else weight.shape[0]
    if (
        x.dtype == torch.int8
        and scales is not None
        and norm is None
        and not centered
        and input_scales is None
    ):
        depth = x.shape[1] * BLOCK
        source = dense(x, torch.int8), x.shape[1] * (BLOCK + SCALE_BYTES), _ROUNDED_INPUT
    else:
        (x, stride), depth = strided(x, 2), x.shape[1]
        source = x, stride * 4, _ROUND_INPUT if quantize else _FLOAT_INPUT
    _require_packed(weight, scales, (parts, part_features, depth), bits, group)
    out = result(rows, part_features if gated else parts * part_features)
    if residual is not None and residual.shape != out.shape:
        raise ValueError(f"a residual {list(residual.shape)} cannot be added to {list(out.shape)}")
    if input_scales is not None and (gated or input_scales.shape != (parts, depth)):
        raise ValueError(
            f"input scales {list(input_scales.shape)} do not suit {parts} ungated parts of {depth}"
        )
    if needed is not None and len(needed) < rows:
        raise ValueError(f"{len(needed)} flags cannot say which of {rows} rows are needed")
    kernel = kernels["packed_linear" if scales is None else "quantized_linear"]
    matmul: Callable[..., None] = kernel
    if slots is not None:
        assert ranks is not None and down is not None and up is not None and widths is not None
        adapters = adapter_arguments(x, parts * part_features, slots, ranks, down, up, widths)
        matmul = functools.partial(kernels["adapted_linear"], kernel.address, *adapters)
    matmul(
        *source, weight, DTYPES[(weight if scales is None else scales).dtype], scales, bits, group,
        centered, dense(norm, torch.float32, depth), dense(norm_bias, torch.float32, depth),
        dense(input_scales, torch.float32), dense(bias, torch.float32, parts * part_features),
        *((None, 0) if residual is None else strided(residual, 2)), dense(needed, torch.bool), None,
        out, rows, depth, parts, part_features, ACTIVATIONS[activation], *(tuning or _DEFAULT_TUNING),
        torch.get_num_threads(), eps,
    )  # fmt: skip
    return out


@register_kernel("quantize_activations", "cpu", recordable=True)
def quantize_activations(x: Tensor) -> Tensor:
    out = result(x.shape[0], count_blocks(x.shape[1]), BLOCK + SCALE_BYTES, dtype=torch.int8)
    kernels["quantize_activations"](*strided(x, 2), out, *x.shape, torch.get_num_threads())
    return out


@register_kernel("packed_rows", "cpu", recordable=True)
def packed_rows(weight: Tensor, features: Tensor) -> Tensor:
    _require_packed(weight, None, (1, weight.shape[1] * panel_width(), weight.shape[2]))
    out = result(features.shape[0], weight.shape[2])
    kernels["packed_rows"](
        weight, DTYPES[weight.dtype], dense(features, torch.int64), out, *out.shape, torch.get_num_threads()
    )
    return out


@register_kernel("quantized_rows", "cpu", recordable=True)
def quantized_rows(
    weight: Tensor, scales: Tensor, features: Tensor, depth: int, bits: int, group: int
) -> Tensor:
    _require_packed(weight, scales, (1, weight.shape[1] * panel_width(), depth), bits, group)
    out = result(features.shape[0], depth)
    kernels["quantized_rows"](
        weight, DTYPES[scales.dtype], scales, bits, group, dense(features, torch.int64), out, *out.shape,
        torch.get_num_threads(),
    )  # fmt: skip
    return out


def _stacks(*stacks: Tensor | None) -> list[Tensor | int | None]:
    """Each with the bytes that one expert takes in it."""
    return [word for stack in stacks for word in (stack, 0 if stack is None else stack.nbytes // len(stack))]


@register_kernel("routed_linear", "cpu", recordable=True)
def routed_linear(
    x: Tensor,
    ids: Tensor,
    weight: Tensor,
    features: int,
    scales: Tensor | None = None,
    bits: int = 0,
    group: int = 0,
) -> Tensor:
    (tokens, top_k), depth, experts = ids.shape, x.shape[-1], len(weight)
    _require_packed(weight, scales, (experts, 1, features, depth), bits, group)
    if ids.dtype != torch.int64 or x.shape[:-1] not in ((tokens, 1), ids.shape):
        raise ValueError(f"{ids.dtype} ids {list(ids.shape)} cannot route rows {list(x.shape)}")
    out = result(tokens, top_k, features)
    kernels["routed_linear"](
        kernels["quantized_linear" if bits else "packed_linear"].address,
        *strided(x.expand(-1, top_k, -1), 3), ids, *ids.stride(), *_stacks(weight, scales),
        DTYPES[(weight if scales is None else scales).dtype], bits, group, out, *out.shape, depth, experts,
        *_DEFAULT_TUNING, torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("quantized_experts", "cpu", recordable=True)
def quantized_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    inner: int,
    bits: int,
    group: int,
    top_k: int,
    renormalize: bool,
    activation: str,
) -> Tensor:
    (tokens, hidden), experts = x.shape, router_logits.shape[1]
    _require_packed(gate_up, gate_up_scales, (experts, 2, inner, hidden), bits, group)
    _require_packed(down, down_scales, (experts, 1, hidden, inner), bits, group)
    if router_logits.shape[0] != tokens or not 0 < top_k <= experts:
        raise ValueError(f"logits {list(router_logits.shape)} cannot route {tokens} rows to {top_k} experts")
    dtype = (gate_up if gate_up_scales is None else gate_up_scales).dtype
    dense(down if down_scales is None else down_scales, dtype)
    out = result(tokens, hidden)
    kernels["mixture_of_experts"](
        kernels["quantized_linear" if bits else "packed_linear"].address,
        *strided(x, 2), *strided(router_logits, 2), *_stacks(gate_up, gate_up_scales, down, down_scales),
        DTYPES[dtype], bits, group, out, tokens, hidden, inner, experts, top_k, renormalize,
        ACTIVATIONS[activation], *_DEFAULT_TUNING, torch.get_num_threads(),
    )  # fmt: skip
    return out


@register_kernel("mixture_of_experts", "cpu", recordable=True)
def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    renormalize: bool,
    activation: str,
) -> Tensor:
    weights = (gate_up, None, down, None, down.shape[-2], 0, 0)
    return quantized_experts(x, router_logits, *weights, top_k, renormalize, activation)
