"""Registers the ops with torch.

An op's default overload runs its reference. Each kernel is another overload, named for its backend, as in
`compiled_llm::paged_attention.triton`. A graph therefore shows which kernel it calls, and engines with
different kernels can share a process.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from compilation.ops import reference

NAMESPACE = "compiled_llm"
REFERENCE = "reference"

Op = Callable[..., Any]
Implementation = TypeVar("Implementation", bound=Op)


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _no_result(*_: object) -> None:
    return None


_CACHES = ("key_cache", "value_cache")
# name: (fake, mutated arguments). An undeclared write would be dropped as dead code.
_OPS: dict[str, tuple[Op, tuple[str, ...]]] = {
    "rms_norm": (_like_first, ()),
    "add_rms_norm": (lambda x, *_: (_like_first(x), _like_first(x)), ()),
    "gated_activation": (lambda x, _: x.new_empty(*x.shape[:-1], x.shape[-1] // 2), ()),
    "rotary_embedding": (_like_first, ()),
    "write_kv_cache": (_no_result, _CACHES),
    "rope_and_cache": (_like_first, _CACHES),
    "paged_attention": (_no_result, ("out",)),
    "packed_linear": (lambda x, weight, _, features: x.new_empty(x.shape[0], weight.shape[0] * features), ()),
    "packed_rows": (lambda w, features: w.new_empty(features.shape[0], w.shape[2], dtype=torch.float32), ()),
    "packed_gated_linear": (lambda x, _w, _b, features, _a: x.new_empty(x.shape[0], features), ()),
    "mixture_of_experts": (_like_first, ()),
}

# Library, unlike torch.library.custom_op, adds no Python layers to a call and does not import Dynamo.
_library = torch.library.Library(NAMESPACE, "DEF")
_kernels: dict[tuple[str, str], Op] = {}
recordable_kernels: dict[Op, Op] = {}


def register_kernel(
    name: str, backend: str, *, recordable: bool = False
) -> Callable[[Implementation], Implementation]:
    """Makes the decorated function the `backend` overload of op `name`.

    `recordable` promises that it touches tensor contents only through torch ops and native launches, so
    that a launch list may replay those without calling it again.
    """
    fake, mutated = _OPS[name]
    overload = "" if backend == REFERENCE else backend
    full_name = f"{name}.{overload}" if overload else name

    def register(implementation: Implementation) -> Implementation:
        schema = torch.library.infer_schema(getattr(reference, name), mutates_args=mutated)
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


for _name in _OPS:
    register_kernel(_name, REFERENCE)(getattr(reference, _name))
