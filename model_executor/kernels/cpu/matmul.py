"""The `cpu` overload of each op that reads packed weights."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compilation.ops import register_kernel
from compilation.ops.bfloat import BFLOAT_BITS
from compilation.ops.int16 import INT16_BITS
from compilation.ops.quantized import BLOCK, SCALE_BYTES, Coding, count_blocks
from model_executor.kernels.cpu.arguments import ACTIVATIONS, DTYPES, dense, require_packed, result, strided
from model_executor.kernels.cpu.library import kernels, matmul_kernel
from model_executor.kernels.cpu.lora import adapter_arguments
from model_executor.kernels.cpu.processor import is_zen_5, panel_width

# The codes of matmul.h.
_FLOAT_INPUT, _ROUND_INPUT, _ROUNDED_INPUT = range(3)


class Tuning(NamedTuple):
    """As in matmul.h."""

    # Zen 5 decodes 5 to 15% faster from fewer streams that are fetched further ahead.
    streams: int = 2 if is_zen_5() else 4
    prefetch_bytes: int = 3072 if is_zen_5() else 1024
    block_rows: int = 96
    slice: int = 1024
    widen_rows: int = 1 << 30
    tile_rows: int = 0
    first_rows: int = 0
    amx_rows: int = 12


_DEFAULT_TUNING = Tuning()


def _tuning_for(rows: int, table: Sequence[int]) -> Sequence[int]:
    """`table` has Tunings, and between each two the most rows for which the first is meant."""
    size = len(_DEFAULT_TUNING)
    while len(table) > size and rows > table[size]:
        table = table[size + 1 :]
    return table[:size]


def _dtype_code(weight: Tensor, scales: Tensor | None, bits: int) -> int:
    """Scales that are no floats have the one type that their coding allows."""
    dtype = torch.bfloat16 if bits in BFLOAT_BITS else (weight if scales is None else scales).dtype
    return DTYPES[dtype if dtype.is_floating_point else torch.float16]


def _takes_int8(bits: int) -> bool:
    return bits not in (0, INT16_BITS, *BFLOAT_BITS) and Coding.of(bits).levels != "e4m3"


def _float_input(quantize: bool, bits: int) -> int:
    if quantize and not _takes_int8(bits):
        raise ValueError("only weights with integer levels can be multiplied by int8 rows")
    return _ROUND_INPUT if quantize else _FLOAT_INPUT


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
    if x.dtype == torch.int8 and _takes_int8(bits) and norm is None and not centered and input_scales is None:
        depth = x.shape[1] * BLOCK
        source = dense(x, torch.int8), x.shape[1] * (BLOCK + SCALE_BYTES), _ROUNDED_INPUT
    else:
        (x, stride), depth = strided(x, 2), x.shape[1]
        source = x, stride * 4, _float_input(quantize, bits)
    require_packed(weight, scales, (parts, part_features, depth), bits, group)
    out = result(rows, part_features if gated else parts * part_features)
    if residual is not None and residual.shape != out.shape:
        raise ValueError(f"a residual {list(residual.shape)} cannot be added to {list(out.shape)}")
    if input_scales is not None and (gated or input_scales.shape != (parts, depth)):
        raise ValueError(
            f"input scales {list(input_scales.shape)} do not suit {parts} ungated parts of {depth}"
        )
    if needed is not None and len(needed) < rows:
        raise ValueError(f"{len(needed)} flags cannot say which of {rows} rows are needed")
    kernel = matmul_kernel(bits, group)
    matmul: Callable[..., None] = kernel
    if slots is not None:
        assert ranks is not None and down is not None and up is not None and widths is not None
        adapters = adapter_arguments(x, parts * part_features, slots, ranks, down, up, widths)
        matmul = functools.partial(kernels["adapted_linear"], kernel.address, *adapters)
    matmul(
        *source, weight, _dtype_code(weight, scales, bits), scales, bits, group,
        centered, dense(norm, torch.float32, depth), dense(norm_bias, torch.float32, depth),
        dense(input_scales, torch.float32), dense(bias, torch.float32, parts * part_features),
        *((None, 0) if residual is None else strided(residual, 2)), dense(needed, torch.bool), None,
        out, rows, depth, parts, part_features, ACTIVATIONS[activation],
        *_tuning_for(rows, tuning or _DEFAULT_TUNING), torch.get_num_threads(), eps,
    )  # fmt: skip
    return out


@register_kernel("quantize_activations", "cpu", recordable=True)
def quantize_activations(x: Tensor) -> Tensor:
    out = result(x.shape[0], count_blocks(x.shape[1]), BLOCK + SCALE_BYTES, dtype=torch.int8)
    kernels["quantize_activations"](*strided(x, 2), out, *x.shape, torch.get_num_threads())
    return out


@register_kernel("packed_rows", "cpu", recordable=True)
def packed_rows(weight: Tensor, features: Tensor) -> Tensor:
    require_packed(weight, None, (1, weight.shape[1] * panel_width(), weight.shape[2]))
    out = result(features.shape[0], weight.shape[2])
    kernels["packed_rows"](
        weight, DTYPES[weight.dtype], dense(features, torch.int64), out, *out.shape, torch.get_num_threads()
    )
    return out


@register_kernel("quantized_rows", "cpu", recordable=True)
def quantized_rows(
    weight: Tensor, scales: Tensor | None, features: Tensor, depth: int, bits: int, group: int
) -> Tensor:
    require_packed(weight, scales, (1, weight.shape[1] * panel_width(), depth), bits, group)
    out = result(features.shape[0], depth)
    rest = dense(features, torch.int64), out, *out.shape, torch.get_num_threads()
    if bits in BFLOAT_BITS:
        kernels["bfloat_rows"](weight, scales, bits, *rest)
    else:
        kernels[f"quantized_rows_{bits}"](weight, _dtype_code(weight, scales, bits), scales, group, *rest)
    return out


def _stack(weight: Tensor, scales: Tensor | None, bits: int, group: int) -> tuple[Tensor | int | None, ...]:
    """As a Stack of moe.cpp."""
    weight_bytes, scale_bytes = (0 if each is None else each.nbytes // len(each) for each in (weight, scales))
    coding = _dtype_code(weight, scales, bits), bits, group
    return matmul_kernel(bits, group).address, weight, weight_bytes, scales, scale_bytes, *coding


@register_kernel("routed_linear", "cpu", recordable=True)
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
    (tokens, top_k), depth, experts = ids.shape, x.shape[-1], len(weight)
    require_packed(weight, scales, (experts, 1, features, depth), bits, group)
    if ids.dtype != torch.int64 or x.shape[:-1] not in ((tokens, 1), ids.shape):
        raise ValueError(f"{ids.dtype} ids {list(ids.shape)} cannot route rows {list(x.shape)}")
    out = result(tokens, top_k, features)
    kernels["routed_linear"](
        *strided(x.expand(-1, top_k, -1), 3), ids, *ids.stride(), *_stack(weight, scales, bits, group),
        _float_input(quantize, bits), out, *out.shape, depth, experts,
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
    down_bits: int = 0,
    down_group: int = 0,
    quantize: bool = False,
) -> Tensor:
    (tokens, hidden), experts = x.shape, router_logits.shape[1]
    down_coding = down_bits or bits, down_group or group
    require_packed(gate_up, gate_up_scales, (experts, 2, inner, hidden), bits, group)
    require_packed(down, down_scales, (experts, 1, hidden, inner), *down_coding)
    if router_logits.shape[0] != tokens or not 0 < top_k <= experts:
        raise ValueError(f"logits {list(router_logits.shape)} cannot route {tokens} rows to {top_k} experts")
    out = result(tokens, hidden)
    kernels["mixture_of_experts"](
        *strided(x, 2), *strided(router_logits, 2),
        *_stack(gate_up, gate_up_scales, bits, group), *_stack(down, down_scales, *down_coding),
        _float_input(quantize, bits), out, tokens, hidden, inner, experts, top_k,
        renormalize, ACTIVATIONS[activation], *_DEFAULT_TUNING, torch.get_num_threads(),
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
