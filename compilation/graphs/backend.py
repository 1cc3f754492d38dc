"""What a device must offer for its steps to be captured."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")


class Graph(Protocol):
    def replay(self) -> None: ...


class GraphBackend(Protocol):
    """Its graphs share one pool of memory, so a replay may overwrite any other's results."""

    # Whether a graph may be captured between two steps, in about the time that a step takes.
    captures_on_demand: bool

    @property
    def unrecorded_ops(self) -> Collection[str]:
        """Ops that replays call from Python."""

    def capturing(self) -> AbstractContextManager[None]:
        """Surrounds all warm-ups and captures."""

    def capture(self, run: Callable[[], T]) -> tuple[Graph, T]:
        """Notes what `run` does, without doing it. Each replay fills the tensors that it returned."""

    def borrow(self, tensor: Tensor) -> Tensor:
        """The same memory, which the pool stays free to lend to later captures."""
