"""The machine that a benchmark ran on, and its limits as measured then."""

import contextlib
import platform
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch


def identify(device: str) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def describe(device: str, like_kernels: bool = False) -> dict[str, Any]:
    """`like_kernels` takes a CPU's limits from short calls, which can escape other load as kernels do."""
    brief = like_kernels and device == "cpu"
    return {
        **identify(device),
        "read_gb_per_second": round(read_bandwidth(device, brief) / 1e9, 1),
        "matmul_gflop_per_second": round(matmul_rate(device, brief) / 1e9),
    }


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class OtherLoad:
    """Measures what other programs use of the processor, from when it is made."""

    def __init__(self, device: str) -> None:
        self._threads = 1 if device == "cuda" else torch.get_num_threads()
        self._began, self._used = time.perf_counter(), self._seconds_used()

    def cores_taken(self) -> float:
        """On average, of the cores that our threads need. The system counts in ticks, so give it time."""
        seconds = max(time.perf_counter() - self._began, 0.5)
        spare = max((psutil.cpu_count() or 1) - self._threads, 0)
        return max(0.0, (self._seconds_used() - self._used) / seconds - spare)

    def _seconds_used(self) -> float:
        times = psutil.cpu_times()
        return times.user + times.nice + times.system - time.process_time()


def read_bandwidth(device: str, brief: bool = False) -> float:
    """Bytes a second, over a buffer far larger than any cache."""
    buffer = torch.ones(1 << 28 if device == "cuda" else 1 << 27, device=device)
    parts = buffer.split(torch.get_num_threads() << 20 if brief else len(buffer))
    return buffer.nbytes / sum(_best_seconds([part.sum for part in parts], device))


def matmul_rate(device: str, brief: bool = False) -> float:
    """Floating-point operations a second of torch's own matmul on a large square."""
    size, dtype = (8192, torch.float16) if device == "cuda" else (2048, torch.float32)
    if brief:
        size = min(size, 128 * round(3.5 * torch.get_num_threads() ** (1 / 3)))  # about 0.2 GFLOP a thread
    square = torch.randn(size, size, device=device, dtype=dtype)
    out = torch.empty_like(square)
    runs = [lambda: torch.mm(square, square, out=out)] * (16 if brief else 1)
    return 2 * size**3 / min(_best_seconds(runs, device))


def _best_seconds(runs: Sequence[Callable[[], Any]], device: str) -> list[float]:
    """Of each, as they take turns."""
    rounds = [[_seconds(run, device) for run in runs] for _ in range(8)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _seconds(run: Callable[[], Any], device: str) -> float:
    repeats = 10 if device == "cuda" else 1  # spreads the cost of a launch and a sync
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()}, {torch.backends.cpu.get_cpu_capability()}"
    return platform.processor() or platform.machine()
