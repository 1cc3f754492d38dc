"""How many bytes the KV cache may take."""

import gc
from collections.abc import Callable

import torch

from kv.host_share import pools_on_host
from kv.sizing import host_memory_available
from model_executor.layers.context import BuildContext
from model_executor.loader.memory import HugePageAllocator

# The driver keeps each graph's nodes in device memory. An estimate, on the generous side.
_GRAPH_BYTES_PER_LAYER = 256 << 10
# For the allocator's rounding, and for what CUDA libraries take on their first use.
_HEADROOM_BYTES = 256 << 20


def host_budget(context: BuildContext) -> int:
    """Half for all pools, since they are only touched as they fill, and other programs may grow by then."""
    available = host_memory_available()
    # The system counts a mapped file as free memory, but every step reads all of this one.
    if isinstance(allocator := context.allocate, HugePageAllocator) and allocator.image.is_mapped:
        available -= allocator.image.nbytes
    return available // (2 * pools_on_host())


class GpuBudget:
    """Made before anything is loaded, so that it can tell this engine's memory from other people's."""

    def __init__(self, utilization: float) -> None:
        torch.cuda.empty_cache()
        self._free_at_start, total = torch.cuda.mem_get_info()
        self._allowed = min(int(total * utilization), self._free_at_start)

    def measure(
        self, largest_step: Callable[[], None], largest_graph: Callable[[], None] | None, graph_layers: int
    ) -> int:
        """`graph_layers` is the number of graphs to come, times the model's layers."""
        reserved = _peak_bytes(largest_step)
        if largest_graph is not None:  # graphs have a pool of their own
            reserved += _peak_bytes(largest_graph) + graph_layers * _GRAPH_BYTES_PER_LAYER
        gc.collect()
        torch.cuda.empty_cache()
        in_use = max(0, self._free_at_start - torch.cuda.mem_get_info()[0])
        return self._allowed - in_use - reserved - _HEADROOM_BYTES


def _peak_bytes(run: Callable[[], None]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    run()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved() - before
