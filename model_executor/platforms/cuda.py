"""Defaults for NVIDIA GPUs."""

from compilation.config import CompilationMode
from model_executor.platforms.base import BatchLimits, Platform

GIB = 1 << 30


class CudaPlatform(Platform):
    name = "cuda"
    device_noun = "GPU"
    kernel_backend = "triton"
    # flash-attn 2 splits a decode's keys by the width of the block table, and not by the real length.
    attention_backend = "triton"
    async_scheduling = True
    pipeline_tokens = 2048
    # Triton compiles and autotunes on a kernel's first launch, which a capture cannot hold.
    graph_warmups = 1
    capability: tuple[int, int]

    def __init__(self, gpu_name: str, total_memory: int, capability: tuple[int, int], gpus: int = 1) -> None:
        self.gpu_name = gpu_name
        self.total_memory = total_memory
        self.capability = capability
        self.gpus = gpus

    def device_count(self) -> int:
        return self.gpus

    def batch_limits(self, *, serving: bool) -> BatchLimits:
        if self.total_memory >= 160 * GIB:
            return BatchLimits(1024, 16384)
        if self.total_memory >= 70 * GIB and "A100" not in self.gpu_name:
            return BatchLimits(1024, 8192 if serving else 16384)
        return BatchLimits(256, 2048 if serving else 8192)

    def auto_dtype(self, checkpoint_dtype: str) -> str:
        # bfloat16 has the range of float32, but tensor cores take it only from sm_80 on.
        return "bfloat16" if checkpoint_dtype != "float16" and self.capability >= (8, 0) else "float16"

    def bucket_limit(self, max_num_seqs: int) -> int:
        # The room above max_num_seqs is for steps that mix a short prefill into the decodes.
        return max(max_num_seqs, min(2 * max_num_seqs, 512))

    def buckets(self, limit: int) -> list[int]:
        sizes = [1, 2, 4, *range(8, 256, 8)]
        return [size for size in sizes if size <= limit] + list(range(256, limit + 1, 16))

    def graph_obstacle(self, mode: CompilationMode, kernel_backend: str) -> str | None:
        if kernel_backend == "reference":
            return "a CUDA graph cannot hold the reference kernels; set kernel_backend to triton"
        return None
