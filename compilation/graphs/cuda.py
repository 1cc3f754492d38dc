"""Capture with CUDA graphs."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from compilation.collector import collector_paused
from compilation.graphs.backend import Graph, T
from compilation.torch_internals import unowned


class CudaGraphBackend:
    unrecorded_ops = ()

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # The allocator reuses a pool's memory only within one stream.
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        # A collection in the middle of a capture can unload a Triton module, which spoils the graph.
        gc.collect()
        torch.cuda.synchronize()
        with collector_paused(), torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()

    def capture(self, run: Callable[[], T]) -> tuple[Graph, T]:
        # Not torch.cuda.graph, which would sync and empty the allocator's cache for every piece.
        graph = torch.cuda.CUDAGraph()
        # By default, CUDA work in any other thread, such as another engine's, would fail the capture.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            result = run()
        except BaseException:
            # This reports the spoilt capture, and would hide the cause.
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return graph, result

    def borrow(self, tensor: Tensor) -> Tensor:
        return unowned(tensor)
