"""Capture on CPU: a step is recorded as the addresses and arguments of its kernels, and replayed natively."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilation import torch_internals
from compilation.graphs.backend import Graph, T
from compilation.graphs.pool import MemoryPool
from compilation.native.launch import Launcher, active_recorder
from compilation.ops.registry import recordable_kernels
from compilation.torch_internals import OpOverload, tree_leaves, tree_map_only

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class LaunchList:
    def __init__(self) -> None:
        # One native call, unless an op that is not a native kernel splits it.
        self.steps: list[Callable[[], Any]] = []
        # Tensors outside the pool that the launches point into.
        self.kept: list[Tensor] = []

    def replay(self) -> None:
        for step in self.steps:
            step()


class LaunchListBackend:
    captures_on_demand = True

    def __init__(self, in_any_order: bool = False) -> None:
        self.pool = MemoryPool(rounds_up=in_any_order)
        self.unrecorded_ops: set[str] = set()

    def capturing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def capture(self, run: Callable[[], T]) -> tuple[Graph, T]:
        recorder = _Recorder(self)
        token = active_recorder.set(recorder)
        try:
            with recorder:
                result = run()
        finally:
            active_recorder.reset(token)
        recorder.end_native_stretch()
        return recorder.graph, result

    def borrow(self, tensor: Tensor) -> Tensor:
        return torch_internals.unowned(tensor) if self.pool.owns(tensor) else tensor


class _Recorder(torch_internals.OpInterceptor):
    """Native kernels report themselves. Every other op is seen here, so that none can be missed."""

    # Lets compiled pieces call our kernels directly. A recorder that names ops must see them.
    needs_only_launches = True

    def __init__(self, backend: LaunchListBackend) -> None:
        super().__init__()
        self.graph = LaunchList()
        self._backend = backend
        self._launcher: Launcher | None = None
        self._launches: list[bytes] = []

    def add_launch(self, launcher: Launcher, launch: bytes, tensors: Sequence[Tensor]) -> None:
        self._launcher = launcher
        self._launches.append(launch)
        self.graph.kept += [tensor for tensor in tensors if not self._backend.pool.owns(tensor)]

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch_internals.not_intercepted():
            return self._backend.pool.allocate(shape, strides, dtype)

    def end_native_stretch(self) -> None:
        if self._launcher is not None and self._launches:
            self.graph.steps.append(functools.partial(self._launcher.run, b"".join(self._launches)))
            self._launches = []

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":  # a label is no part of the step
            return op(*args, **kwargs)
        if op in recordable_kernels:
            with self:
                return recordable_kernels[op](*args, **kwargs)
        if torch_internals.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.lift_fresh.default:  # a new constant, which the step may go on to change
            op = aten.clone.default
        if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        results = self._results(op, args, kwargs)
        if op.overloadpacket not in _ALLOCATIONS:
            self.end_native_stretch()
            self._backend.unrecorded_ops.add(str(op))
            borrowed = tree_map_only(Tensor, self._backend.borrow, (args, kwargs, tree_leaves(results)))
            self.graph.steps.append(functools.partial(_call_into, op, *borrowed))
        return results

    def _results(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Tensors for the op's results. It cannot be run for them, since its inputs hold nothing yet."""
        if not torch_internals.schema(op).returns:
            return None
        originals = {}

        def shape_only(tensor: Tensor) -> Tensor:
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor
            return meta

        def real(meta: Tensor) -> Tensor:
            in_place = id(meta) in originals
            return originals[id(meta)] if in_place else self.allocate(meta.shape, meta.stride(), meta.dtype)

        meta_args, meta_kwargs = tree_map_only(Tensor, shape_only, (args, kwargs))
        if "device" in meta_kwargs:
            meta_kwargs["device"] = torch.device("meta")
        return tree_map_only(Tensor, real, op(*meta_args, **meta_kwargs))


def _call_into(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[Any]) -> None:
    results = op(*args, **kwargs)
    leaves = [results] if isinstance(results, Tensor) else tree_leaves(results)
    for target, result in zip(targets, leaves, strict=True):
        if target is not None and target.data_ptr() != result.data_ptr():
            target.copy_(result)
