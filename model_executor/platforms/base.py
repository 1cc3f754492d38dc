"""What a device tells the config about itself."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from compilation.config import CompilationMode


class BatchLimits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int


class Platform(ABC):
    name: str
    # What `device_count` counts.
    device_noun: str
    kernel_backend: str
    attention_backend: str
    async_scheduling: bool
    graph_warmups: int
    # The default size of a pipeline's step: just enough for a matmul's full speed, as stages wait for each.
    pipeline_tokens: int
    # CUDA compute capability.
    capability: tuple[int, int] | None = None

    @abstractmethod
    def device_count(self) -> int:
        """How many ranks this machine can run."""

    @abstractmethod
    def batch_limits(self, *, serving: bool) -> BatchLimits:
        """The default size of a step, for a server or for offline use."""

    @abstractmethod
    def auto_dtype(self, checkpoint_dtype: str) -> str:
        """The type that attention has to read under dtype="auto"."""

    @abstractmethod
    def bucket_limit(self, max_num_seqs: int) -> int:
        """Where the default buckets end: at `max_num_seqs` or beyond."""

    @abstractmethod
    def buckets(self, limit: int) -> list[int]:
        """The default buckets that are no larger than `limit`."""

    @abstractmethod
    def graph_obstacle(self, mode: CompilationMode, kernel_backend: str) -> str | None:
        """Why no graph can be captured with these settings, or None if one can."""
