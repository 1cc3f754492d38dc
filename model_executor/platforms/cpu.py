"""Defaults for CPU."""

from compilation.config import CompilationMode
from model_executor.platforms.base import BatchLimits, Platform
from model_executor.platforms.cores import usable_cores


class CpuPlatform(Platform):
    name = "cpu"
    device_noun = "core"
    kernel_backend = "cpu"
    attention_backend = "cpu"
    # The next step would be prepared on the very cores that run this one.
    async_scheduling = False
    graph_warmups = 0
    pipeline_tokens = 256

    def device_count(self) -> int:
        return usable_cores()

    def batch_limits(self, *, serving: bool) -> BatchLimits:
        return BatchLimits(max_num_seqs=128, max_num_batched_tokens=2048)

    def auto_dtype(self, checkpoint_dtype: str) -> str:
        return checkpoint_dtype

    def bucket_limit(self, max_num_seqs: int) -> int:
        return max_num_seqs

    def buckets(self, limit: int) -> list[int]:
        # Dense, because past a few rows a padded row costs as much as a real one.
        sizes = [*range(1, 16), *range(16, 32, 2), *range(32, 64, 4), *range(64, 128, 8)]
        return [size for size in sizes if size <= limit] + list(range(128, limit + 1, 16))

    def graph_obstacle(self, mode: CompilationMode, kernel_backend: str) -> str | None:
        if mode in (CompilationMode.STOCK_TORCH_COMPILE, CompilationMode.DYNAMO_TRACE_ONCE):
            return "on CPU, graphs need compilation mode 0 or 3"
        return None
