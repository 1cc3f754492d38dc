"""compiled-llm bench host: the host's share of a decode step, and the cost of adding a request."""

import collections
import contextlib
import dataclasses
import random
import statistics
import time
from typing import Any

from compilation.profiling import listening
from compiled_llm.api.startup import start_engine
from compiled_llm.bench.options import BenchArgs, HostOptions, RoundOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.engine.engine import Engine
from compiled_llm.requests.sampling_params import SamplingParams
from model_executor.runner.runner import ModelRunner

_PROMPT_TOKENS = 32
_ADDED = 200
_HOST_LABELS = ("schedule", "inputs", "sample", "update", "detokenize")
# A GPU runs the model while the host waits for a step's result.
_MODEL_LABELS = ("forward", "logits", "wait")
_PARTS = (*_HOST_LABELS, "other")
_STEP_COLUMNS = {
    "batch": "{batch:d}",
    "step, ms": "{step_ms:.2f}",
    **{part: "{" + part + ":.2%}" for part in (*_PARTS, "host")},
}
_ADDING_COLUMNS = {"waiting": "{waiting:d}", "microseconds to add a request": "{microseconds:.1f}"}


def run(args: BenchArgs) -> None:
    options, rounds = args.build(HostOptions), args.build(RoundOptions)
    with contextlib.closing(start_engine(args)) as engine:
        if not isinstance(engine.runner, ModelRunner) or engine.config.speculative_config:
            raise ValueError("this benchmark needs an engine in one process, without speculative_config")
        if max(options.batch_sizes, default=0) > (limit := engine.config.scheduler_config.max_num_seqs or 0):
            raise ValueError(f"batch_sizes must be at most max_num_seqs ({limit})")
        facts = facts_of(engine.config)
        steps = [
            _step_shares(engine, size, options.decode_steps, rounds.rounds) for size in options.batch_sizes
        ]
        adding = _adding_costs(engine, options.waiting, rounds.rounds)
    result = {**facts, "steps": steps, "adding": adding}
    print_report(result, rounds.json, steps=_STEP_COLUMNS, adding=_ADDING_COLUMNS)


class _Stopwatch:
    """Adds up the time in the parts of a step. Time in one that is inside another counts for the inner."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._running, self._since = ["other"], time.perf_counter()

    def enter(self, part: str) -> None:
        self.lap()
        self._running.append(part)

    def leave(self) -> None:
        self.lap()
        self._running.pop()

    def lap(self) -> None:
        now = time.perf_counter()
        self.seconds[self._running[-1]] += now - self._since
        self._since = now


@dataclasses.dataclass
class _Listener:
    watch: _Stopwatch
    part: str

    def __enter__(self) -> None:
        self.watch.enter(self.part)

    def __exit__(self, *_: object) -> None:
        self.watch.leave()


def _time_step(engine: Engine) -> dict[str, float]:
    watch = _Stopwatch()
    listeners = {name: _Listener(watch, name) for name in _HOST_LABELS}
    with listening(listeners | dict.fromkeys(_MODEL_LABELS, _Listener(watch, "model"))):
        watch.lap()
        watch.seconds.clear()
        engine.step()
        watch.lap()
    return watch.seconds


def _step_shares(engine: Engine, batch: int, num_steps: int, rounds: int) -> dict[str, float]:
    """Medians over all steps. The host's share is all of a step but the model and its output projection."""
    rng, samples = random.Random(batch), []
    for _ in range(rounds):
        requests = _add(engine, batch, rng, streams=True, max_tokens=None)
        while any(request.metrics.first_token_time is None for request in requests):
            engine.step()
        samples += [_time_step(engine) for _ in range(num_steps)]
        if any(request.metrics.finished_time for request in requests):
            raise ValueError("the sequences ended early; lower decode_steps, or raise max_model_len")
        engine.abort([request.request_id for request in requests])

    def share(part: str) -> float:
        return statistics.median(sample[part] / sum(sample.values()) for sample in samples)

    step_ms = 1000 * statistics.median(sum(sample.values()) for sample in samples)
    shares = {part: share(part) for part in _PARTS}
    return {"batch": batch, "step_ms": step_ms, **shares, "host": 1 - share("model")}


def _adding_costs(engine: Engine, lengths: list[int], rounds: int) -> list[dict[str, float]]:
    """Checking a request and queueing it. The lengths take turns, as the machine's speed drifts."""
    rng = random.Random(0)
    seconds: dict[int, list[float]] = {length: [] for length in lengths}
    for _ in range(rounds):
        for length, times in seconds.items():
            requests = _add(engine, length, rng)
            start = time.perf_counter()
            added = _add(engine, _ADDED, rng)
            times.append((time.perf_counter() - start) / _ADDED)
            engine.abort([request.request_id for request in requests + added])
            engine.reset_prefix_cache()  # It also empties the queue of what was aborted.
    return [
        {"waiting": length, "microseconds": 1e6 * statistics.median(times)}
        for length, times in seconds.items()
    ]


def _add(
    engine: Engine, count: int, rng: random.Random, streams: bool = False, max_tokens: int | None = 1
) -> list[Any]:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    vocabulary, requests = range(engine.runner.vocab_size), []
    for _ in range(count):
        prompt = rng.choices(vocabulary, k=_PROMPT_TOKENS)
        request = engine.requests.create({"prompt_token_ids": prompt}, params)
        engine.add(request, lambda _: None, streams)
        requests.append(request)
    return requests
