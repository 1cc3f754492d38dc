"""Launch lists for the steps that are too large for any bucket.

Python is several times slower between large kernels, which empty the processor's caches, than in one stretch
before them. And malloc would hand each large result back to the system, for the next layer to fault in again.
"""

from collections.abc import Callable

from torch import Tensor

from compilation.graphs.launch_list import LaunchListBackend


class OneOffLists:
    def __init__(self) -> None:
        self._backend, self._most_tokens = LaunchListBackend(), 0

    def run(self, forward: Callable[[], Tensor], num_tokens: int) -> Tensor:
        if num_tokens > self._most_tokens:  # the pool's blocks are too small now, and it never frees one
            self._backend, self._most_tokens = LaunchListBackend(), num_tokens
        graph, output = self._backend.capture(forward)
        graph.replay()
        return output

    def release(self) -> None:
        self._backend, self._most_tokens = LaunchListBackend(), 0
