"""Chooses the matmul's tiles and kernels by timing them on a model's own weights."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilation.graphs.launch_list import LaunchListBackend
from compilation.ops.bfloat import BFLOAT_BITS
from model_executor.kernels.cpu import processor
from model_executor.kernels.cpu.matmul import Tuning, fused_linear

logger = logging.getLogger(__name__)


class Matmul(NamedTuple):
    depth: int
    weight: Tensor
    scales: Tensor | None = None
    bits: int = 0
    group: int = 0
    quantize: bool = False

    @property
    def features(self) -> int:
        return self.weight.shape[1] * processor.panel_width()


# The most rows of each range of buckets, and the rows at which it is timed. The last has no end.
_RANGES = ((1, 1), (3, 2), (6, 4), (12, 8), (24, 16), (64, 32), (None, 384))
TIMED_ROWS = [rows for _, rows in _RANGES]
_WEIGHTS_PER_RUN, _PRODUCTS_PER_RUN = 60_000_000, 600_000_000
_PAIRS, _NEVER = 7, 1 << 30


def tune(matmuls: Sequence[Matmul], like: Tensor) -> list[int]:
    """The `tuning` of `fused_linear` for those of a step's `matmuls` that have such a weight."""
    alike = [each for each in matmuls if (each.weight.shape, each.weight.dtype) == (like.shape, like.dtype)]
    if not alike:
        return list(Tuning())
    backend = LaunchListBackend()
    # In a step, the other weights push these out of the processor's caches.
    evict = recorded(backend, _sample(matmuls[::-1], _WEIGHTS_PER_RUN), 1, Tuning())
    table: list[Any] = []
    for most_rows, rows in _RANGES:
        best, sample = Tuning(), _sample(alike, weights_per_run(rows))
        for field, value in _choices(alike[0], rows):
            if (candidate := best._replace(**{field: value})) != best:
                new, old = (recorded(backend, sample, rows, each) for each in (candidate, best))
                best = candidate if _clearly_faster(new, old, evict if rows < 64 else list) else best
        table += [*best, most_rows]
    logger.info(
        "Tuned the matmuls of %d inputs and %d outputs.", alike[0].depth, len(like) * alike[0].features
    )
    return table[:-1]


def weights_per_run(rows: int) -> int:
    """Far more than a cache holds at one row, and fewer at more rows."""
    return min(_WEIGHTS_PER_RUN, _PRODUCTS_PER_RUN // rows)


def _choices(matmul: Matmul, rows: int) -> Iterator[tuple[str, int]]:
    """The fields of Tuning that matter to it, with values to try."""
    tallest = 12 if processor.vector_lanes() == 16 else 6
    choices: dict[str, Sequence[int]] = {"prefetch_bytes": (512, 1024, 2048, 4096) if rows <= 16 else ()}
    if rows <= 4:
        choices["streams"] = (4, 2, 1)
    else:
        choices["tile_rows"] = (tallest * 2 // 3,)
    if rows > tallest and matmul.bits in BFLOAT_BITS:
        choices["first_rows"] = (tallest // 2, tallest * 2 // 3)
    if rows > tallest and not matmul.bits:
        choices["widen_rows"] = (1,)
    if rows > 1 and matmul.quantize and processor.quantized_variants()[0].name == "AMX":
        choices["amx_rows"] = (1 if rows < Tuning().amx_rows else _NEVER,)
    if rows > 64:
        choices |= {"block_rows": (48, 192, 384), "slice": (512, 2048)}
    return ((field, value) for field, values in choices.items() for value in values)


def _clearly_faster(new: Callable[[], Any], old: Callable[[], Any], prepare: Callable[[], Any]) -> bool:
    """Noise must not displace a default: the new one has to win nearly every pair, and by something."""
    ratios = []
    for pair in range(_PAIRS):
        seconds = {}
        for run in (new, old) if pair % 2 else (old, new):
            prepare()
            seconds[run] = seconds_of(run)
        ratios.append(seconds[new] / seconds[old])
        if sum(ratio >= 1 for ratio in ratios) > 1:
            return False
    return statistics.median(ratios) < 0.985


def seconds_of(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _sample(matmuls: Sequence[Matmul], weights: int) -> list[Matmul]:
    """The first few, each cut short if need be."""
    sample = []
    for matmul in matmuls:
        kept = (slice(1), slice(max(2, weights // (matmul.depth * processor.panel_width()))))
        scales = None if matmul.scales is None else matmul.scales[kept]
        sample.append(matmul._replace(weight=matmul.weight[kept], scales=scales))
    sizes = itertools.accumulate(each.depth * each.features for each in sample)
    return [each for each, total in zip(sample, sizes, strict=True) if total <= weights] or sample[:1]


def recorded(
    backend: LaunchListBackend, matmuls: Sequence[Matmul], rows: int, tuning: Tuning
) -> Callable[[], Any]:
    inputs = {depth: torch.ones(rows, depth) for depth in {matmul.depth for matmul in matmuls}}

    def run() -> None:
        for matmul in matmuls:
            depth, weight, scales, bits, group, quantize = matmul
            stored = (weight, matmul.features, None, scales, bits, group)
            fused_linear(inputs[depth], *stored, quantize=quantize, tuning=tuning)

    graph, _ = backend.capture(run)
    return graph.replay
