"""Runs contenders in turn, and compares each with the first, round by round."""

import json
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from compilation.progress import progress
from compiled_llm.bench.workloads import WARM_UP, WORKLOADS, Request, make_requests

Contender = Callable[[list[Request]], float | None]
# Each contender's seconds, round by round.
Times = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Row:
    workload: str
    contender: str
    # The median.
    seconds: float
    # This contender's time over the first one's in the same round: the median, least and greatest.
    ratio: float
    ratio_low: float
    ratio_high: float


def summarise(workload: str, times: Times) -> list[Row]:
    rows = []
    for name, seconds in times.items():
        ratios = [own / first for own, first in zip(seconds, next(iter(times.values())), strict=True)]
        rows.append(
            Row(
                workload,
                name,
                statistics.median(seconds),
                statistics.median(ratios),
                min(ratios),
                max(ratios),
            )
        )
    return rows


def warm_up(contenders: Iterable[Contender], vocab_size: int) -> None:
    for run in contenders:
        run(make_requests(WARM_UP, vocab_size, random.Random(1)))


def time_rounds(
    contenders: Mapping[str, Contender],
    workloads: Sequence[str],
    rounds: int,
    vocab_size: int,
    after_round: Callable[[], None] | None = None,
) -> dict[str, Times]:
    """By workload. A contender that cannot run one is left out of it."""
    rng = random.Random(0)
    timed: dict[str, Times] = {}
    for workload in workloads:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for number in progress(range(rounds), workload, "round"):
            requests = make_requests(WORKLOADS[workload], vocab_size, rng)
            # Going first or last must favour nobody.
            for name in reversed(times) if number % 2 else times:
                if (seconds := contenders[name](requests)) is not None:
                    times[name].append(seconds)
            if after_round:
                after_round()
        timed[workload] = {name: seconds for name, seconds in times.items() if seconds}
    return timed


def alternate(
    contenders: Mapping[str, Contender], workloads: Sequence[str], rounds: int, vocab_size: int
) -> list[Row]:
    warm_up(contenders.values(), vocab_size)
    timed = time_rounds(contenders, workloads, rounds, vocab_size)
    return [row for workload, times in timed.items() for row in summarise(workload, times)]


def print_rows(rows: Sequence[Row], facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps({**facts, "rows": [asdict(row) for row in rows]}, indent=2))
        return
    for name, value in facts.items():
        print(f"{name}: {value}")
    width = max(len(row.contender) for row in rows)
    print(f"\n{'workload':<9} {'':<{width}}  seconds  time relative to the first (least to greatest)")
    for row in rows:
        spread = f"{row.ratio:.2f} ({row.ratio_low:.2f} to {row.ratio_high:.2f})"
        print(f"{row.workload:<9} {row.contender:<{width}}  {row.seconds:7.3f}  {spread}")
