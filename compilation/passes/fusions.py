"""The built-in fusions."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compilation.ops import reference
from compilation.passes.base import PassContext
from compilation.passes.pattern import Pattern, PatternPass

_ANY_EPS = 1.234e-5
_ANY_FEATURES, _ANY_BITS, _ANY_GROUP = 43, 7, 96


def _is_norm_weight(weight: Tensor, x: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.shape == x.shape[-1:]


class FuseAddRMSNorm(PatternPass):
    name = "fuse_add_rms_norm"

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        rms_norm = context.ops.layer_op("rms_norm")

        def search(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
            total = residual + x
            return rms_norm(total, weight, eps), total

        def suits(x: Tensor, residual: Tensor, weight: Tensor, _: float) -> bool:
            rows = x.ndim == residual.ndim == 2 and x.shape == residual.shape
            return rows and x.dtype == residual.dtype == context.dtype and _is_norm_weight(weight, x)

        rows = context.example(5, 16)
        examples = [rows, rows, context.example(16, dtype=torch.float32), _ANY_EPS]
        yield Pattern(search, context.ops.kernel("add_rms_norm"), examples, suits)


class FuseSiluMul(PatternPass):
    """Into the gate and up matmul where that is ours; otherwise into one kernel after it."""

    name = "fuse_silu_mul"
    activation = "silu"

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        ops, activation = context.ops, self.activation
        gate = ops.gate_op(activation)
        if ops.panel_width:
            yield from self._matmul_patterns(context)
        if gate is reference.gated_activation:
            examples = [context.example(5, 16), activation]
            kernel = ops.kernel("gated_activation")
            yield Pattern(gate, kernel, examples, lambda x, _: x.ndim == 2 and x.dtype == context.dtype)

    def _matmul_patterns(self, context: PassContext) -> Iterator[Pattern]:
        activation, example = self.activation, context.example
        gate, linear = context.ops.gate_op(activation), context.ops.kernel("fused_linear")
        formats: list[tuple[Tensor, list[Any]]] = [
            (example(2, 2, 32, 32), []),
            (example(2, 2, 8, 32, dtype=torch.int32), [example(2, 2, 1, 32), _ANY_BITS, _ANY_GROUP]),
        ]
        for weight, quantization in formats:
            for bias in (None, example(2 * _ANY_FEATURES)):
                yield Pattern(
                    lambda *arguments: gate(linear(*arguments), activation),
                    lambda *arguments: linear(*arguments, activation=activation),
                    [example(5, 32), weight, _ANY_FEATURES, bias, *quantization],
                    lambda _, weight, *__: len(weight) == 2,
                )


class FuseGeluMul(FuseSiluMul):
    name = "fuse_gelu_mul"
    activation = "gelu_tanh"


class FuseRopeKVCache(PatternPass):
    name = "fuse_rope_kvcache"
    with_norms = False

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        ops, example = context.ops, context.example
        rms_norm: Callable[..., Any] = ops.layer_op("rms_norm")
        rotate, write = ops.layer_op("rotary_embedding"), ops.kernel("write_kv_cache")

        def search(query, key, value, positions, cos_sin, keys, values, slots, query_norm, key_norm, eps):  # type: ignore[no-untyped-def]
            if query_norm is not None:
                query, key = rms_norm(query, query_norm, eps), rms_norm(key, key_norm, eps)
            query, key = rotate(query, positions, cos_sin), rotate(key, positions, cos_sin)
            write(key, value, keys, values, slots)
            return query

        def suits(query, key, value, _positions, cos_sin, _keys, _values, _slots, query_norm, key_norm, _eps):  # type: ignore[no-untyped-def]
            norms = query_norm is None or (
                _is_norm_weight(query_norm, query) and _is_norm_weight(key_norm, key)
            )
            alike = (
                query.shape[::2] == key.shape[::2]
                and query.dtype == key.dtype == value.dtype == context.dtype
            )
            return query.ndim == 3 and alike and norms and cos_sin.dtype == torch.float32

        heads, indices, cache = example(5, 2, 16), example(5, dtype=torch.int64), example(3, 4, 2, 16)
        norms = [*[example(16, dtype=torch.float32)] * 2, _ANY_EPS] if self.with_norms else [None, None, 0.0]
        for rotary_dim in (16, 8):  # rotating part of a head takes other ops
            cos_sin = example(7, rotary_dim, dtype=torch.float32)
            examples = [heads, heads, heads, indices, cos_sin, cache, cache, indices, *norms]
            yield Pattern(search, ops.kernel("rope_and_cache"), examples, suits)


class FuseQKNormRopeKVCache(FuseRopeKVCache):
    name = "fuse_qk_norm_rope_kvcache"
    with_norms = True
