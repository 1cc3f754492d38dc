"""Runs contenders in turn, and compares each with the first, round by round."""

import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from compilation.progress import progress
from compiled_llm.bench.workloads import WARM_UP, WORKLOADS, Request, make_requests

T = TypeVar("T")
Contender = Callable[[list[Request]], float | None]
# Each contender's seconds, round by round.
Times = Mapping[str, Sequence[float]]
SPREAD = "{ratio:.2f} ({ratio_low:.2f} to {ratio_high:.2f})"
ROW_COLUMNS = {
    "workload": "{workload}",
    "": "{contender}",
    "seconds": "{seconds:.3f}",
    "time relative to the first (least to greatest)": SPREAD,
}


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
        spread = statistics.median(ratios), min(ratios), max(ratios)
        rows.append(Row(workload, name, statistics.median(seconds), *spread))
    return rows


def take_turns(
    title: str,
    contenders: Mapping[str, Callable[[T], float | None]],
    tasks: Sequence[T],
    after_round: Callable[[], None] | None = None,
) -> Times:
    """Each task is a round. A contender that cannot run them is left out."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number, task in enumerate(progress(tasks, title, "round")):
        # Going first or last must favour nobody.
        for name in reversed(times) if number % 2 else times:
            if (seconds := contenders[name](task)) is not None:
                times[name].append(seconds)
        if after_round:
            after_round()
    return {name: seconds for name, seconds in times.items() if seconds}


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
    """By workload."""
    rng, timed = random.Random(0), {}
    for workload in dict.fromkeys(workloads):
        tasks = [make_requests(WORKLOADS[workload], vocab_size, rng) for _ in range(rounds)]
        timed[workload] = take_turns(workload, contenders, tasks, after_round)
    return timed


def alternate(
    contenders: Mapping[str, Contender], workloads: Sequence[str], rounds: int, vocab_size: int
) -> list[Row]:
    warm_up(contenders.values(), vocab_size)
    timed = time_rounds(contenders, workloads, rounds, vocab_size)
    return [row for workload, times in timed.items() for row in summarise(workload, times)]
