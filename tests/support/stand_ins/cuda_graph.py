"""A strict stand-in for torch.cuda.CUDAGraph, over CPU tensors.

As on a GPU, a capture runs no kernel, and a replay runs none of the captured Python: it repeats each launch
with the addresses and host scalars that it had. Where a GPU would silently read freed memory, this raises.
"""

import contextlib
import functools
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction

from compilation.graphs.cuda import CudaGraphBackend
from compilation.graphs.pool import MemoryPool
from compilation.native.launch import active_recorder
from compilation.torch_internals import (
    OpInterceptor,
    is_composite,
    not_intercepted,
    tree_leaves,
    tree_map_only,
    unowned,
)

aten = torch.ops.aten
SYNCING_OPS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
SYNCING_METHODS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.item}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}


class _RefuseHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in SYNCING_METHODS:
            raise RuntimeError(f"host sync during capture: {function.__name__}")
        return function(*args, **(kwargs or {}))


class StrictGraph(OpInterceptor):
    on_side_stream = False
    # Any step may have made one, unless they were cleared since.
    may_have_workspace = True

    def capture_begin(self, pool, capture_error_mode):
        assert active_recorder.get() is None, "a capture is already under way"
        assert self.on_side_stream, "the default stream cannot be captured"
        assert not self.may_have_workspace, "the graph would keep a cuBLAS workspace that it does not own"
        StrictGraph.may_have_workspace = True
        self._pool, self._launches, self._outside = pool, [], []
        self._capture = contextlib.ExitStack()
        self._capture.callback(active_recorder.reset, active_recorder.set(self))
        self._capture.enter_context(_RefuseHostReads())
        self._capture.enter_context(self)
        note = functools.partialmethod(_note_triton_launch, self, InterpretedFunction.run)
        self._capture.enter_context(mock.patch.object(InterpretedFunction, "run", note))

    def capture_end(self):
        self._capture.close()

    def replay(self):
        for storage, address in self._outside:
            if storage() is None or storage().data_ptr() != address:
                raise RuntimeError("a buffer that the graph reads has moved or been freed")
        for launch in self._launches:
            launch()

    def note(self, function, *args, **kwargs):
        with not_intercepted():
            args, kwargs = tree_map_only(torch.Tensor, self._address_only, (args, kwargs))
        self._launches.append(functools.partial(function, *args, **kwargs))

    def _address_only(self, tensor):
        if not self._pool.owns(tensor):
            storage = tensor.untyped_storage()
            self._outside.append((weakref.ref(storage), storage.data_ptr()))
        return unowned(tensor)

    def add_launch(self, launcher, launch, tensors):
        """Inductor's C++ kernels stand in for its Triton ones."""
        self.note(lambda *_: launcher.run(launch), *tensors)

    def allocate(self, shape, strides, dtype):
        with not_intercepted(), torch._C.DisableTorchFunction():
            tensor = self._pool.allocate(shape, strides, dtype)
            return tensor.fill_(torch.nan if dtype.is_floating_point else 0)

    def intercept(self, op, args, kwargs):
        masks = op.overloadpacket in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if masks or op.overloadpacket in SYNCING_OPS:
            raise RuntimeError(f"host sync during capture: {op}")
        if op is aten.lift_fresh.default:
            raise RuntimeError("copy from pageable host memory during capture")
        if op.namespace != "aten":  # its Python runs now and never again
            with self, _RefuseHostReads():
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self.note(op, *args, **kwargs)
            return kwargs.get("out", args[0])
        shapes = op(*args, **kwargs)
        results = tree_map_only(torch.Tensor, lambda x: self.allocate(x.shape, x.stride(), x.dtype), shapes)
        if op.overloadpacket not in ALLOCATIONS:
            self.note(_run_into, op, args, kwargs, tree_leaves(results))
        return results


def _note_triton_launch(kernel, graph, run, *args, **kwargs):
    graph.note(run, kernel, *args, **kwargs)


def _run_into(op, args, kwargs, targets):
    for target, result in zip(targets, tree_leaves(op(*args, **kwargs)), strict=True):
        target.copy_(result)


def install(monkeypatch):
    """Makes engines on CPU capture through the CUDA backend."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StrictGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", MemoryPool)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(
        torch.cuda, "stream", lambda _: mock.patch.object(StrictGraph, "on_side_stream", True)
    )
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(StrictGraph, "may_have_workspace", True)
    clear = functools.partial(setattr, StrictGraph, "may_have_workspace", False)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", clear, raising=False)
    monkeypatch.setattr("model_executor.runner.graphs.graph_backend", lambda _: CudaGraphBackend())
