"""What the engine counts, under vLLM's names."""

import bisect
import collections
import itertools
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple, get_args

from compiled_llm.requests.outputs import FinishReason, RequestMetrics

logger = logging.getLogger(__name__)

PREFIX = "compiled_llm:"
_LOG_INTERVAL_SECONDS = 10.0
_SECONDS = [step * 10**power / 1000 for power in range(7) for step in (1, 2, 5)]
_TOKENS = [float(step * 10**power) for power in range(6) for step in (1, 2, 5)]
_COUNTERS = (
    "prompt_tokens",
    "generation_tokens",
    "num_preemptions",
    "prefix_cache_queries",
    "prefix_cache_hits",
)
_HISTOGRAM_BOUNDS = {
    "time_to_first_token_seconds": _SECONDS,
    "inter_token_latency_seconds": _SECONDS,
    "e2e_request_latency_seconds": _SECONDS,
    "request_queue_time_seconds": _SECONDS,
    "request_prefill_time_seconds": _SECONDS,
    "request_decode_time_seconds": _SECONDS,
    "request_prompt_tokens": _TOKENS,
    "request_generation_tokens": _TOKENS,
}


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    # How many values were at most each bound. The last bound is "+Inf".
    buckets: dict[str, int]


@dataclass
class Vector(Metric):
    """A counter for each position."""

    values: list[int]


class Load(NamedTuple):
    num_requests_running: int
    num_requests_waiting: int
    kv_cache_usage_perc: float  # from 0 to 1, despite the name


class DraftStats:
    def __init__(self, max_tokens: int) -> None:
        self.num_drafts = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self._accepted_by_position = [0] * max_tokens

    def observe(self, num_drafted: int, num_accepted: int) -> None:
        self.num_drafts += 1
        self.num_draft_tokens += num_drafted
        self.num_accepted_tokens += num_accepted
        for position in range(num_accepted):
            self._accepted_by_position[position] += 1

    def snapshot(self, labels: dict[str, str]) -> list[Metric]:
        prefix = PREFIX + "spec_decode_"
        names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
        return [
            *(Counter(prefix + name, labels, getattr(self, name)) for name in names),
            Vector(prefix + "num_accepted_tokens_per_pos", labels, self._accepted_by_position[:]),
        ]


@dataclass
class ExternalStats:
    """Tokens that were looked for in the tiers under the prefix cache, and those that came from there."""

    queries: int = 0
    hits: int = 0

    def snapshot(self, labels: dict[str, str]) -> list[Metric]:
        return [Counter(f"{PREFIX}external_prefix_cache_{name}", labels, n) for name, n in vars(self).items()]


class Stats:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.num_preemptions = 0
        self.prefix_cache_queries = 0
        self.prefix_cache_hits = 0
        # None without speculative decoding.
        self.drafts: DraftStats | None = None
        # None without tiers under the prefix cache.
        self.external: ExternalStats | None = None
        self.finish_reasons: collections.Counter[FinishReason | None] = collections.Counter()
        self._bucket_counts = {name: [0] * (len(bounds) + 1) for name, bounds in _HISTOGRAM_BOUNDS.items()}
        self._sums = dict.fromkeys(_HISTOGRAM_BOUNDS, 0.0)
        self.restart_log_interval()

    def observe(self, histogram: str, value: float) -> None:
        self._bucket_counts[histogram][bisect.bisect_left(_HISTOGRAM_BOUNDS[histogram], value)] += 1
        self._sums[histogram] += value

    def observe_request(self, times: RequestMetrics, num_prompt_tokens: int, num_output_tokens: int) -> None:
        """Records a finished request, with those of its phases that it lived through."""
        self.observe("request_prompt_tokens", num_prompt_tokens)
        self.observe("request_generation_tokens", num_output_tokens)
        for histogram, start, end in (
            ("e2e_request_latency_seconds", times.arrival_time, times.finished_time),
            ("request_queue_time_seconds", times.arrival_time, times.first_scheduled_time),
            ("request_prefill_time_seconds", times.first_scheduled_time, times.first_token_time),
            ("request_decode_time_seconds", times.first_token_time, times.finished_time),
        ):
            if start is not None and end is not None:
                self.observe(histogram, end - start)

    def snapshot(self, load: Load, labels: dict[str, str]) -> list[Metric]:
        metrics: list[Metric] = [
            Gauge(PREFIX + name, labels, value) for name, value in load._asdict().items()
        ]
        metrics += (Counter(PREFIX + name, labels, getattr(self, name)) for name in _COUNTERS)
        for reason in get_args(FinishReason):
            count = self.finish_reasons[reason]
            metrics.append(Counter(PREFIX + "request_success", labels | {"finished_reason": reason}, count))
        for name, counts in self._bucket_counts.items():
            bounds = [*map(str, _HISTOGRAM_BOUNDS[name]), "+Inf"]
            buckets = dict(zip(bounds, itertools.accumulate(counts), strict=True))
            metrics.append(Histogram(PREFIX + name, labels, sum(counts), self._sums[name], buckets))
        return metrics + [
            each for part in (self.drafts, self.external) if part for each in part.snapshot(labels)
        ]

    def restart_log_interval(self) -> None:
        self._interval_start = (time.monotonic(), self.prompt_tokens, self.generation_tokens)

    def log_if_due(self, load: Load) -> None:
        start, prompt_tokens, generation_tokens = self._interval_start
        seconds = time.monotonic() - start
        if seconds < _LOG_INTERVAL_SECONDS:
            return
        logger.info(
            "%.1f prompt and %.1f output tokens/s, %d running, %d waiting, %.1f%% of the KV cache in use",
            (self.prompt_tokens - prompt_tokens) / seconds,
            (self.generation_tokens - generation_tokens) / seconds,
            load.num_requests_running,
            load.num_requests_waiting,
            100 * load.kv_cache_usage_perc,
        )
        if (drafts := self.drafts) and drafts.num_drafts:
            logger.info(
                "So far, %.1f%% of drafted tokens were accepted, and a draft gave %.2f tokens",
                100 * drafts.num_accepted_tokens / drafts.num_draft_tokens,
                1 + drafts.num_accepted_tokens / drafts.num_drafts,
            )
        self.restart_log_interval()
