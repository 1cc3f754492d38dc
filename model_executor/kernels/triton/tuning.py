"""Fills the table of tiles, by timing candidates on this GPU. Each candidate's result is checked first."""

import functools
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime.errors import OutOfResources

from compilation.graphs.cuda import CudaGraphBackend
from model_executor.kernels.triton import attention, linear, tiles
from model_executor.kernels.triton.activation import gated_activation
from model_executor.kernels.triton.attention_kernels import EVERY
from model_executor.kernels.triton.layout import ceil_div
from model_executor.kernels.triton.norm import add_rms_norm

logger = logging.getLogger(__name__)

# A timed run goes through copies of its inputs that together fill the GPU's cache this many times.
_CACHE_FILLS = 3
_MOST_COPIES, _LEAST_CALLS, _REPLAYS = 64, 8, 9
# Noise must not displace what runs without a table.
_MARGIN = 0.98
# Of a right result, relative to its largest value.
_TOLERANCE = 2**-5

# Takes the number of a copy of the inputs.
Run = Callable[[int], Tensor]


class Trial(NamedTuple):
    copies: int
    # By tile. The first is what runs if no other is clearly faster.
    candidates: dict[Any, Run]
    # What runs without a table, if that is not the first candidate.
    default: Run | None = None


@dataclass(frozen=True)
class LinearWork:
    matmul: linear.Matmul
    # Either it adds to the residual, or it reads a norm.
    adds_residual: bool

    @property
    def shape(self) -> tiles.Shape:
        return self.matmul.shape

    def trial(self, device: torch.device) -> Trial:
        rows, dtype, features, depth, gated = matmul = self.matmul
        size = (1 + gated) * features, depth
        copies = _count_copies(size[0] * depth * dtype.itemsize, device)
        weights = _normal(dtype, device, copies, *size).mul_(depth**-0.5)
        x, gain, activation = (
            _normal(dtype, device, rows, depth),
            torch.ones(depth, device=device),
            "silu" * gated,
        )
        if self.adds_residual:
            fused = linear.Fused(residual=_normal(dtype, device, rows, features))
        else:
            fused = linear.Fused(norm=gain, eps=1e-5, activation=activation)

        def default(copy: int) -> Tensor:
            """Here the residual is added by the norm that follows."""
            out = F.linear(x if self.adds_residual else add_rms_norm(x, x, gain, 1e-5)[0], weights[copy])
            return gated_activation(out, activation) if gated else out

        def run(tiling: linear.Tiling | None, copy: int) -> Tensor:
            if tiling is None:
                return linear.around_cublas(features, x, weights[copy], fused)
            return linear.in_one_kernel(matmul, tiling, x, weights[copy], fused)

        tilings = [None, matmul.default_tiling(), *self._other_tilings()]
        return Trial(copies, {tiling: functools.partial(run, tiling) for tiling in tilings}, default)

    def _other_tilings(self) -> list[linear.Tiling]:
        if self.matmul.rows == 1:
            sizes = [(2, 1024, 4, 1), (4, 1024, 4, 1), (4, 1024, 4, 3), (8, 512, 4, 1), (16, 256, 4, 4)]
        else:
            sizes = [(16, 128, 2, 6), (16, 256, 4, 4), (32, 128, 4, 6), (32, 256, 4, 4), (64, 128, 4, 4)]
        return [] if self.matmul.dtype == torch.float32 else list(map(linear.Tiling._make, sizes))


@dataclass(frozen=True)
class AttentionWork:
    heads: attention.Heads
    kv_heads: int
    block_size: int
    # The keys of a timed sequence.
    length: int = 2048
    # Decoding is timed alone, and in a batch of this size.
    batch: int = 8

    @property
    def shape(self) -> tiles.Shape:
        return self.heads.shape

    def trial(self, device: torch.device) -> Trial:
        like_decode, dtype, _, features, group = heads = self.heads
        sequences, new_tokens = (self.batch, 1) if like_decode else (1, self.length)
        width = ceil_div(self.length, self.block_size)
        size = 2, sequences * width, self.block_size, self.kv_heads, features
        copies = _count_copies(torch.Size(size).numel() * dtype.itemsize, device) if like_decode else 1
        caches = _normal(dtype, device, copies, *size)
        query = _normal(dtype, device, sequences * new_tokens, self.kv_heads * group, features)
        indices = functools.partial(torch.arange, dtype=torch.int32, device=device)
        tables = indices(sequences * width).view(width, sequences).T.contiguous()
        starts, lengths = indices(sequences + 1) * new_tokens, torch.full_like(tables[:, 0], self.length)

        def run(tiling: attention.Tiling, copy: int) -> Tensor:
            out = torch.empty_like(query)
            for count in sorted({1, sequences}):
                rows, (keys, values) = count * new_tokens, caches[copy]
                tensors = query[:rows], keys, values, tables[:count], starts, lengths[:count], out[:rows]
                attention.launch(tiling, EVERY.value, *tensors, features**-0.5, 0, 0.0)
            return out

        if like_decode:
            sizes = [(16, 32, 4, 5), (16, 32, 2, 7), (16, 64, 4, 3), (16, 64, 4, 7), (16, 128, 4, 5)]
        else:
            sizes = [(128, 32, 8, 5), (128, 64, 8, 3), (128, 128, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3)]
        tilings = [heads.default_tiling(device), *(heads.tiling(device, *each) for each in sizes)]
        return Trial(copies, {tiling: functools.partial(run, tiling) for tiling in tilings})


Work = LinearWork | AttentionWork


def tune(work: Work, device: torch.device) -> list[str]:
    """Puts the fastest candidate in the table. Returns those that gave a wrong result, in words."""
    copies, candidates, default = work.trial(device)
    first, *_ = candidates
    expected, times, wrong = candidates[first](0).float(), {}, []
    for tiling, run in candidates.items():
        try:
            error = (run(0).float() - expected).abs().max()
        except OutOfResources:
            continue
        if error <= _TOLERANCE * expected.abs().max():
            times[tiling] = microseconds(run, copies, device)
        else:
            wrong.append(f"{tiling} of {work.shape} is off by {error:.3g}")
            logger.warning("Not using a tile that gives a wrong result: %s.", wrong[-1])
    best = min(times, key=lambda tiling: times[tiling] * (_MARGIN if tiling == first else 1))
    untuned = times[first] if default is None else microseconds(default, copies, device)
    tiles.record(device, work.shape, tiles.Measured(best and list(best), times[best], untuned))
    return wrong


def microseconds(run: Callable[[int], object], copies: int, device: torch.device) -> float:
    """Of one call, in a CUDA graph that makes many."""
    if device.type == "cpu":  # Triton's interpreter
        return _timed(lambda: run(0))
    calls = max(copies, _LEAST_CALLS)

    def run_all() -> None:
        for copy in itertools.islice(itertools.cycle(range(copies)), calls):
            run(copy)

    backend = CudaGraphBackend()
    with backend.capturing():
        run(0)
        graph, _ = backend.capture(run_all)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:  # The first replay keeps the device busy while the rest are queued.
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / calls


def fusing_pays(works: Sequence[LinearWork], device: torch.device) -> bool:
    """Whether all of these matmuls have been measured, and are faster together as `fused_linear`."""
    measured = [each for work in works if (each := tiles.find(device, work.shape))]
    fused = sum(each.microseconds for each in measured)
    return len(measured) == len(works) and fused < _MARGIN * sum(
        each.default_microseconds for each in measured
    )


def _timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)


def _count_copies(num_bytes: int, device: torch.device) -> int:
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 1
    return min(ceil_div(_CACHE_FILLS * cache, num_bytes), _MOST_COPIES)


def _normal(dtype: torch.dtype, device: torch.device, *size: int) -> Tensor:
    """From a generator of its own, which leaves the program's random numbers as they were."""
    generator = torch.Generator(device).manual_seed(sum(size))
    return torch.randn(size, generator=generator, dtype=dtype, device=device)
