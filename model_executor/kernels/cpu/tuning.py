"""Chooses the matmul's tiles and kernels by timing them on a model's own weights."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilation.graphs.launch_list import LaunchListBackend
from model_executor.kernels.cpu.library import panel_width
from model_executor.kernels.cpu.matmul import Tuning, fused_linear

logger = logging.getLogger(__name__)


class Matmul(NamedTuple):
    depth: int
    weight: Tensor
    scales: Tensor | None = None
    bits: int = 0
    group: int = 0
    quantize: bool = False


# A field of Tuning, the values to try, and the rows of the steps that it matters to.
_TRIALS = (
    ("streams", (2, 1), 1),
    ("prefetch_bytes", (512, 2048, 4096), 1),
    ("widen_rows", (48,), 384),
    ("block_rows", (48, 192), 384),
    ("slice", (512, 2048), 384),
    ("widen_rows", (13,), 16),
)
# A timed run reads about this many weights at one row, far more than a cache holds, and fewer at more rows.
_WEIGHTS_PER_RUN, _PRODUCTS_PER_RUN = 100_000_000, 2_000_000_000
_PAIRS = 7


def tune(matmuls: Sequence[Matmul]) -> Tuning:
    """`matmuls` are in the order of a step."""
    best, backend = Tuning(), LaunchListBackend()
    if not matmuls:
        return best
    for field, values, rows in _TRIALS:
        if field == "widen_rows" and all(matmul.bits for matmul in matmuls):  # they have no such choice
            continue
        sample = _sample(matmuls, min(_WEIGHTS_PER_RUN, _PRODUCTS_PER_RUN // rows))
        for value in values:
            candidate = best._replace(**{field: value})
            if _clearly_faster(*(_recorded(backend, sample, rows, each) for each in (candidate, best))):
                best = candidate
    logger.info("Tuned the matmuls: %s.", best)
    return best


def _clearly_faster(new: Callable[[], Any], old: Callable[[], Any]) -> bool:
    """Noise must not displace a default: the new one has to win nearly every pair, and by something."""
    ratios = []
    for pair in range(_PAIRS):
        seconds = {run: _seconds(run) for run in ((new, old) if pair % 2 else (old, new))}
        ratios.append(seconds[new] / seconds[old])
        if sum(ratio >= 1 for ratio in ratios) > 1:
            return False
    return statistics.median(ratios) < 0.985


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _sample(matmuls: Sequence[Matmul], weights: int) -> list[Matmul]:
    """The first few, each cut short if need be so that all of a layer's take part."""
    sample = []
    for matmul in matmuls:
        kept = (slice(1), slice(max(2, weights // 4 // (matmul.depth * panel_width()))))
        scales = None if matmul.scales is None else matmul.scales[kept]
        sample.append(matmul._replace(weight=matmul.weight[kept], scales=scales))
    sizes = itertools.accumulate(each.depth * each.weight.shape[1] * panel_width() for each in sample)
    return [each for each, total in zip(sample, sizes, strict=True) if total <= weights] or sample[:1]


def _recorded(
    backend: LaunchListBackend, matmuls: Sequence[Matmul], rows: int, tuning: Tuning
) -> Callable[[], Any]:
    inputs = {depth: torch.ones(rows, depth) for depth in {matmul.depth for matmul in matmuls}}

    def run() -> None:
        for depth, weight, scales, bits, group, quantize in matmuls:
            features = weight.shape[1] * panel_width()
            fused_linear(
                inputs[depth], weight, features, None, scales, bits, group, quantize=quantize, tuning=tuning
            )

    graph, _ = backend.capture(run)
    return graph.replay
