"""Turns repeated timings into figures that other load on the machine moves little.

Such load only ever adds time, and seldom to the same call in every round. So each call counts with its
fastest time, and the median beside it shows how far the rounds were apart.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiled_llm.explain.costs import Cost

# Two times disagree if one is this many times the other.
_DISAGREE = 1.25


@dataclass
class Call:
    name: str
    seconds: float
    # None where the kernel's arguments cannot be seen.
    cost: Cost | None


class Round(NamedTuple):
    step_seconds: float
    calls: list[Call]


def summarize_rounds(
    rounds: Sequence[Round], cores_taken: float, gb_per_second: float, gflop_per_second: float
) -> dict[str, Any]:
    """`cores_taken` is by other programs, and the rates are the machine's limits. Slow kernels come first."""
    samples = defaultdict[tuple[str, int], list[Call]](list)
    for each in rounds:
        seen = Counter[str]()
        for call in each.calls:
            samples[call.name, seen[call.name]].append(call)
            seen[call.name] += 1
    by_kernel = defaultdict[str, list[list[Call]]](list)
    for (name, _), calls in samples.items():
        by_kernel[name].append(calls)
    limits = gb_per_second * 1e9, gflop_per_second * 1e9
    total = _row("all kernels", list(samples.values()), *limits)
    kernels = [_row(name, calls, *limits) for name, calls in by_kernel.items()]
    for row in (*kernels, total):
        row["share"] = row["seconds"] / (total["seconds"] or 1)
    steps = [each.step_seconds for each in rounds]
    return {
        "rounds": len(rounds),
        "step_seconds": min(steps),
        "median_step_seconds": statistics.median(steps),
        "kernels": sorted(kernels, key=lambda row: -row["seconds"]),
        "total": total,
        "warnings": list(_warnings(steps, total, cores_taken)),
    }


def _row(name: str, calls: Sequence[Sequence[Call]], bandwidth: float, peak: float) -> dict[str, Any]:
    """`calls` has, for each call in a step, its samples from all rounds."""
    times = [[sample.seconds for sample in samples] for samples in calls]
    fastest, median = sum(map(min, times)), sum(map(statistics.median, times))
    costs = [samples[0].cost for samples in calls if samples[0].cost is not None]
    reading, computing = [cost.bytes / bandwidth for cost in costs], [cost.flops / peak for cost in costs]
    return {
        "name": name,
        "calls": len(calls),
        "seconds": fastest,
        "median_seconds": median,
        "unsteady": median > _DISAGREE * fastest,
        "bytes": sum(cost.bytes for cost in costs) if costs else None,
        "flops": sum(cost.flops for cost in costs),
        # The time that its calls would take at the machine's limits, as a share of the time that they took.
        "share_of_limit": sum(map(max, reading, computing)) / fastest if costs and fastest else None,
        "limit": "arithmetic" if sum(computing) > sum(reading) else "memory",
    }


def _warnings(steps: Sequence[float], total: dict[str, Any], cores_taken: float) -> Iterator[str]:
    fastest, median, kernels = min(steps), statistics.median(steps), total["seconds"]
    if cores_taken > 0.25:  # A steady load slows all rounds alike.
        yield (
            f"Other programs took {cores_taken:.1f} of the step's cores, so these times are too high, and "
            "the limits may be too low."
        )
    if median > _DISAGREE * fastest or total["unsteady"]:
        yield (
            f"The rounds disagree: the step took {_ms(fastest)} at best and {_ms(median)} in the median, and "
            f"its kernels {_ms(kernels)} and {_ms(total['median_seconds'])}. The machine was probably busy, "
            "so run this again when it is idle."
        )
    if kernels > 1.1 * fastest:
        yield (
            f"The kernels add up to {_ms(kernels)}, which is more than the whole step's {_ms(fastest)}. A "
            "kernel that is timed by itself must wake its threads, so short ones look slower than they are."
        )


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
