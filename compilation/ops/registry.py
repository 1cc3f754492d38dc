"""Registers the ops with torch.

An op's default overload runs its reference. Each kernel is another overload, named for its backend, as in
`compiled_llm::paged_attention.triton`. A graph therefore shows which kernel it calls, and engines with
different kernels can share a process.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from compilation.ops import reference
from compilation.ops.packing import count_parts
from compilation.ops.quantized import BLOCK, SCALE_BYTES, count_blocks

NAMESPACE = "compiled_llm"
REFERENCE = "reference"

Op = Callable[..., Any]
Implementation = TypeVar("Implementation", bound=Op)


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _no_result(*_: object) -> None:
    return None


def _quantized_linear(x: Tensor, weight: Tensor, _s: Tensor, _b: object, features: int, *_: object) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.int8 else x.dtype
    return x.new_empty(x.shape[0], weight.shape[0] * features, dtype=dtype)


def _fused_linear(*args: Any, **kwargs: Any) -> Tensor:
    given = inspect.signature(reference.fused_linear).bind(*args, **kwargs).arguments
    x, weight, features = given["x"], given["weight"], given["part_features"]
    parts = 1 if given.get("activation") else count_parts(weight, features)
    return x.new_empty(x.shape[0], parts * features, dtype=x.dtype if weight.ndim == 2 else torch.float32)


def _quantized_rows(weight: Tensor, _s: Tensor, features: Tensor, depth: int, *_: object) -> Tensor:
    return weight.new_empty(features.shape[0], depth, dtype=torch.float32)


def _quantized_activations(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], count_blocks(x.shape[1]), BLOCK + SCALE_BYTES, dtype=torch.int8)


_CACHES = ("key_cache", "value_cache")
# name: (fake, mutated arguments). An undeclared write would be dropped as dead code.
_OPS: dict[str, tuple[Op, tuple[str, ...]]] = {
    "rms_norm": (_like_first, ()),
    "layer_norm": (_like_first, ()),
    "add_rms_norm": (lambda x, *_: (_like_first(x), _like_first(x)), ()),
    "gated_activation": (lambda x, _: x.new_empty(*x.shape[:-1], x.shape[-1] // 2), ()),
    "rotary_embedding": (_like_first, ()),
    "write_kv_cache": (_no_result, _CACHES),
    "rope_and_cache": (_like_first, _CACHES),
    "paged_attention": (_no_result, ("out",)),
    "table_rows": (lambda table, ids: table.new_empty(ids.shape[0], table.shape[1], dtype=torch.float32), ()),
    "packed_rows": (lambda w, features: w.new_empty(features.shape[0], w.shape[2], dtype=torch.float32), ()),
    "mixture_of_experts": (_like_first, ()),
    "quantize_activations": (_quantized_activations, ()),
    "quantized_linear": (_quantized_linear, ()),
    "fused_linear": (_fused_linear, ()),
    "quantized_rows": (_quantized_rows, ()),
    "quantized_experts": (_like_first, ()),
    "add_lora": (_like_first, ()),
    "softcap": (_like_first, ()),
    "top_k": (
        lambda x, k: (x.new_empty(*x.shape[:-1], k), x.new_empty(*x.shape[:-1], k, dtype=torch.int64)),
        (),
    ),
    "routed_linear": (lambda x, ids, _, features, *__: x.new_empty(*ids.shape, features), ()),
}

# Library, unlike torch.library.custom_op, adds no Python layers to a call and does not import Dynamo.
_library = torch.library.Library(NAMESPACE, "DEF")
_definitions: dict[str, tuple[Op, Op, tuple[str, ...]]] = {}
_kernels: dict[tuple[str, str], Op] = {}
recordable_kernels: dict[Op, Op] = {}


def define_op(meaning: Op, fake: Op, mutated: tuple[str, ...] = ()) -> None:
    """Adds an op with the name and signature of `meaning`, which is its reference."""
    _definitions[meaning.__name__] = meaning, fake, mutated
    register_kernel(meaning.__name__, REFERENCE)(meaning)


def register_kernel(
    name: str, backend: str, *, recordable: bool = False
) -> Callable[[Implementation], Implementation]:
    """Makes the decorated function the `backend` overload of op `name`.

    `recordable` promises that it touches tensor contents only through torch ops and native launches, so
    that a launch list may replay those without calling it again.
    """
    meaning, fake, mutated = _definitions[name]
    overload = "" if backend == REFERENCE else backend
    full_name = f"{name}.{overload}" if overload else name

    def register(implementation: Implementation) -> Implementation:
        schema = torch.library.infer_schema(meaning, mutates_args=mutated)
        _library.define(full_name + schema, tags=(torch.Tag.needs_exact_strides,))
        _library.impl(full_name, implementation, "CompositeExplicitAutograd")
        _library.impl(full_name, fake, "Meta")
        op = getattr(getattr(getattr(torch.ops, NAMESPACE), name), overload or "default")
        _kernels[name, backend] = op
        if recordable:
            recordable_kernels[op] = implementation
        return implementation

    return register


def find_kernel(name: str, backend: str) -> Op:
    if (name, backend) not in _kernels:
        known = ", ".join(sorted(other for op, other in _kernels if op == name))
        raise ValueError(f"the op {name} has no {backend!r} kernel; it has: {known}")
    return _kernels[name, backend]


for _name, _definition in _OPS.items():
    define_op(getattr(reference, _name), *_definition)
