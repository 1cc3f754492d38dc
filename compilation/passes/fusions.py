"""The built-in fusions."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from compilation.ops import NAMESPACE, reference
from compilation.ops.packing import count_parts
from compilation.passes.base import PassContext
from compilation.passes.matching import is_size
from compilation.passes.pattern import Pattern, PatternPass
from compilation.shapes import is_dense, type_of
from compilation.splitting import op_name

_ANY_EPS = 1.234e-5
_ANY_FEATURES, _ANY_BITS, _ANY_GROUP, _ANY_OFFSET = 43, 7, 96, 6
_MATMUL_OPS = [f"{NAMESPACE}::{name}" for name in ("fused_linear", "quantize_activations", "add_lora")]
aten = torch.ops.aten


def _calls(graph: fx.Graph, op: Any) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=op, sort=False)


def _given(arguments: Sequence[Any]) -> list[int]:
    return [index for index, argument in enumerate(arguments) if argument is not None]


def _is_norm_weight(weight: Tensor, x: Tensor) -> bool:
    return (
        weight.dtype == torch.float32 and type_of(weight.shape) == type_of(x.shape[-1:]) and is_dense(weight)
    )


class FuseAddRMSNorm(PatternPass):
    name = "fuse_add_rms_norm"

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        rms_norm = context.ops.layer_op("rms_norm")

        def search(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
            total = residual + x
            return rms_norm(total, weight, eps), total

        def suits(x: Tensor, residual: Tensor, weight: Tensor, _: float) -> bool:
            rows = x.ndim == residual.ndim == 2 and type_of(x.shape) == type_of(residual.shape)
            return rows and x.dtype == residual.dtype == context.dtype and _is_norm_weight(weight, x)

        rows = context.example(5, 16)
        examples = [rows, rows, context.example(16, dtype=torch.float32), _ANY_EPS]
        yield Pattern(search, context.ops.kernel("add_rms_norm"), examples, suits)


class FuseRMSNorm(PatternPass):
    """A model's first norm follows no add. In a Llama it is all that Inductor would have to build."""

    name = "fuse_rms_norm"

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        def suits(x: Tensor, weight: Tensor, _: float) -> bool:
            return x.ndim == 2 and x.dtype == context.dtype and _is_norm_weight(weight, x)

        def objection(norm: fx.Node) -> str | None:
            feeds_matmuls = all(op_name(user) in _MATMUL_OPS or is_size(user) for user in norm.users)
            return None if feeds_matmuls else "the norm's result is needed by an op that is no matmul"

        if context.ops.panel_width:
            examples = [context.example(5, 16), context.example(16, dtype=torch.float32), _ANY_EPS]
            kernel = context.ops.kernel("rms_norm")
            yield Pattern(reference.rms_norm, kernel, examples, suits, _has_plain_norm, objection)


def _has_plain_norm(graph: fx.Graph) -> bool:
    return bool(_calls(graph, aten.rsqrt.default))


class FuseSiluMul(PatternPass):
    """Into the gate and up matmul where that is ours; otherwise into one kernel after it."""

    name = "fuse_silu_mul"

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        return self._patterns(context, "silu")

    def _patterns(self, context: PassContext, activation: str) -> Iterator[Pattern]:
        ops = context.ops
        gate = ops.gate_op(activation)
        if ops.panel_width or ops.backend == "triton":
            yield from self._matmul_patterns(context, activation)
        if gate is reference.gated_activation:
            examples = [context.example(5, 16), activation]
            kernel = ops.kernel("gated_activation")
            yield Pattern(gate, kernel, examples, lambda x, _: x.ndim == 2 and x.dtype == context.dtype)

    def _matmul_patterns(self, context: PassContext, activation: str) -> Iterator[Pattern]:
        example = context.example
        gate, linear = context.ops.gate_op(activation), context.ops.kernel("fused_linear")
        formats: list[tuple[Tensor, list[Any]]] = [
            (example(2, 2, 32, 32), []),
            (example(2, 2, 64, 32, dtype=torch.uint8), [None, _ANY_BITS, _ANY_GROUP]),
            (example(2, 2, 8, 32, dtype=torch.int32), [example(2, 2, 1, 32), _ANY_BITS, _ANY_GROUP]),
        ]

        def may_occur(arguments: list[Any], graph: fx.Graph) -> bool:
            return any(_given(call.args[3:]) == _given(arguments) for call in _calls(graph, linear))

        for weight, quantization in formats:
            for bias in (None, example(2 * _ANY_FEATURES)):
                yield Pattern(
                    lambda *arguments: gate(linear(*arguments), activation),
                    lambda *arguments: linear(*arguments, activation=activation),
                    [example(5, 32), weight, _ANY_FEATURES, bias, *quantization],
                    lambda _, weight, features, *__: count_parts(weight, features) == 2,
                    functools.partial(may_occur, [bias, *quantization]),
                )


class FuseGeluMul(FuseSiluMul):
    name = "fuse_gelu_mul"

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        def may_occur(pattern: Pattern, activation: str, graph: fx.Graph) -> bool:
            gates = _calls(graph, context.ops.kernel("gated_activation"))
            found = _calls(graph, aten.gelu.default) or any(activation in gate.args for gate in gates)
            return bool(found) and pattern.may_occur(graph)

        for activation in ("gelu_tanh", "gelu"):
            for pattern in self._patterns(context, activation):
                yield replace(pattern, may_occur=functools.partial(may_occur, pattern, activation))


class FuseRopeKVCache(PatternPass):
    name = "fuse_rope_kvcache"
    with_norms = False

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        ops, example = context.ops, context.example
        rms_norm: Callable[..., Any] = ops.layer_op("rms_norm")
        rotate, write = ops.layer_op("rotary_embedding"), ops.kernel("write_kv_cache")

        def search(  # type: ignore[no-untyped-def]
            query, key, value, positions, cos_sin, keys, values, slots, query_norm, key_norm, eps, *layout
        ):
            if query_norm is not None:
                query, key = rms_norm(query, query_norm, eps), rms_norm(key, key_norm, eps)
            query, key = (rotate(x, positions, cos_sin, *layout) for x in (query, key))
            write(key, value, keys, values, slots)
            return query

        def suits(query, key, value, positions, cos_sin, _keys, _values, _slots, query_norm, key_norm, *_):  # type: ignore[no-untyped-def]
            norms = query_norm is None or (
                _is_norm_weight(query_norm, query) and _is_norm_weight(key_norm, key)
            )
            alike = (
                type_of(query.shape[::2]) == type_of(key.shape[::2])
                and query.dtype == key.dtype == value.dtype == context.dtype
            )
            types = (positions.dtype, cos_sin.dtype) == (torch.int64, torch.float32)
            return query.ndim == 3 and alike and norms and types and is_dense(positions) and is_dense(cos_sin)

        def may_occur(interleaved: bool, unturned_parts: int, graph: fx.Graph) -> bool:
            """The reference ends in a concatenation, of as many parts as its layout has."""
            if not _calls(graph, write):
                return False
            if rotate is not reference.rotary_embedding:
                return any(len(call.args) > 3 for call in _calls(graph, rotate))
            parts = 2 - interleaved + unturned_parts
            joined = any(len(cat.all_input_nodes) == parts for cat in _calls(graph, aten.cat.default))
            return joined and (not interleaved or bool(_calls(graph, aten.stack.default)))

        indices = example(5, dtype=torch.int64)
        # Each layout takes other ops, and so does leaving the last features of a head as they are.
        for interleaved, offset, rest in itertools.product((False, True), (0, _ANY_OFFSET), (0, 8)):
            size = offset + 16 + rest
            heads, cache = example(5, 2, size), example(3, 4, 2, size)
            cos_sin, norm = example(7, 16, dtype=torch.float32), example(size, dtype=torch.float32)
            norms = [norm, norm, _ANY_EPS] if self.with_norms else [None, None, 0.0]
            layout = [interleaved, offset] if offset else [True] if interleaved else []
            examples = [heads, heads, heads, indices, cos_sin, cache, cache, indices, *norms, *layout]
            pattern = Pattern(search, ops.kernel("rope_and_cache"), examples, suits)
            look = functools.partial(may_occur, interleaved, bool(offset) + bool(rest))
            yield replace(pattern, may_occur=look) if layout else pattern


class FuseQKNormRopeKVCache(FuseRopeKVCache):
    name = "fuse_qk_norm_rope_kvcache"
    with_norms = True

    def patterns(self, context: PassContext) -> Iterator[Pattern]:
        def may_occur(pattern: Pattern, graph: fx.Graph) -> bool:
            norms = _calls(graph, aten.rsqrt.default) + _calls(graph, context.ops.kernel("rms_norm"))
            return any(norm.meta["val"].ndim == 3 for norm in norms) and pattern.may_occur(graph)

        for pattern in super().patterns(context):
            yield replace(pattern, may_occur=functools.partial(may_occur, pattern))
