"""Capture with CUDA graphs."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from compilation.collector import collector_paused
from compilation.graphs.backend import Graph, T
from compilation.torch_internals import clear_cublas_workspaces, unowned


class CudaGraphBackend:
    unrecorded_ops = ()
    captures_on_demand = False

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # The allocator reuses a pool's memory only within one stream.
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        # A collection in the middle of a capture can unload a Triton module, which spoils the graph.
        gc.collect()
        torch.cuda.synchronize()
        # A cached block serves only the stream that freed it, so the steps' and the warm-ups' would add up.
        torch.cuda.empty_cache()
        with collector_paused(), torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def capture(self, run: Callable[[], T]) -> tuple[Graph, T]:
        # Not torch.cuda.graph, which would sync and empty the allocator's cache for every piece.
        graph = torch.cuda.CUDAGraph()
        # The graph must take its workspace from its own pool. The warm-up's could be freed under it.
        clear_cublas_workspaces()
        # By default, CUDA work in any other thread, such as another engine's, would fail the capture.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            result = run()
        except BaseException:
            # This reports the spoilt capture, and would hide the cause.
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        else:
            graph.capture_end()
        finally:
            clear_cublas_workspaces()  # or eager matmuls would go on using the pool's memory
        return graph, result

    def borrow(self, tensor: Tensor) -> Tensor:
        return unowned(tensor)
