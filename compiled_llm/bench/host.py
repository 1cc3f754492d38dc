"""compiled-llm bench host: the host's share of a decode step, and the cost of adding a request."""

import argparse
import collections
import contextlib
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from compilation.options import config, option
from compiled_llm.bench.options import RoundOptions
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.requests.sampling_params import SamplingParams

if TYPE_CHECKING:
    from compiled_llm.engine.engine import Engine

_PROMPT_TOKENS = 32
_ADDED = 200
_PARTS = ("schedule", "inputs", "sample", "update", "detokenize")


@config
class HostOptions:
    """What to time."""

    batch_sizes: list[int] = option([1, 64], "Sequences that decode together.", shapes_code=False, minimum=1)
    decode_steps: int = option(16, "Steps to time in each round.", shapes_code=False, minimum=1)
    waiting: list[int] = option(
        [1000, 10000], "Requests that wait while more are added.", shapes_code=False, minimum=0
    )


class HostArgs(EngineArgs):
    extra_configs = (HostOptions, RoundOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, HostArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.startup import start_engine
    from compiled_llm.explain import machine
    from model_executor.runner.runner import ModelRunner

    args = read_engine_arguments(namespace, HostArgs)
    silence_stats(args)
    options, rounds = args.build(HostOptions), args.build(RoundOptions)
    with contextlib.closing(start_engine(args)) as engine:
        if not isinstance(engine.runner, ModelRunner) or engine.config.speculative_config:
            raise ValueError("this benchmark needs an engine in one process, without speculative_config")
        if max(options.batch_sizes, default=0) > (limit := engine.config.scheduler_config.max_num_seqs or 0):
            raise ValueError(f"batch_sizes must be at most max_num_seqs ({limit})")
        facts = {
            "model": engine.config.model_config.model,
            **machine.describe(engine.config.device_config.device),
        }
        steps = [
            _step_shares(engine, batch, options.decode_steps, rounds.rounds) for batch in options.batch_sizes
        ]
        adding = _adding_costs(engine, options.waiting, rounds.rounds)
    if rounds.json:
        print(json.dumps({**facts, "steps": steps, "adding": adding}, indent=2))
        return
    for name, value in facts.items():
        print(f"{name}: {value}")
    columns = (*_PARTS, "other", "host")
    print(f"\nbatch  step, ms{''.join(f'{name:>12}' for name in columns)}")
    for row in steps:
        print(f"{row['batch']:5}  {row['step_ms']:8.2f}{''.join(f'{row[name]:12.2%}' for name in columns)}")
    print("\nwaiting  microseconds to add a request")
    for row in adding:
        print(f"{row['waiting']:7}  {row['microseconds']:.1f}")


class _Stopwatch:
    """Adds up the time in some methods. Time in one that another calls counts only for the inner one."""

    def __init__(self) -> None:
        self.seconds: collections.Counter[str] = collections.Counter()
        self._inner = 0.0

    @contextlib.contextmanager
    def timing(self, part: str, owner: Any, name: str) -> Iterator[None]:
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            outer, self._inner, start = self._inner, 0.0, time.perf_counter()
            result = method(*arguments, **options)
            seconds = time.perf_counter() - start
            self.seconds[part] += seconds - self._inner  # type: ignore[assignment]
            self._inner = outer + seconds
            return result

        setattr(owner, name, timed)
        try:
            yield
        finally:
            delattr(owner, name)


def _step_shares(engine: "Engine", batch: int, num_steps: int, rounds: int) -> dict[str, float]:
    """Medians over all steps. The host's share is all of a step but the model and its output projection."""
    runner: Any = engine.runner
    rng, samples = random.Random(batch), []
    for _ in range(rounds):
        requests = _add(engine, batch, rng, streams=True, max_tokens=None)
        while any(request.metrics.first_token_time is None for request in requests):
            engine.step()
        watch = _Stopwatch()
        with contextlib.ExitStack() as stack:
            for part, owner, name in (
                ("schedule", engine._scheduler, "schedule"),
                ("inputs", runner.graphs.inputs, "fill"),
                ("inputs", runner.graphs.inputs, "mark_needed_rows"),
                ("model", runner, "forward"),
                ("model", runner.model, "logits"),
                ("sample", runner.head, "run"),
                ("update", engine._scheduler, "update"),
                ("detokenize", engine._outputs, "process"),
                ("other", engine, "step"),
            ):
                stack.enter_context(watch.timing(part, owner, name))
            stack.enter_context(_device_waits_as_model(watch, runner))
            for _ in range(num_steps):
                watch.seconds.clear()
                engine.step()
                samples.append(watch.seconds.copy())
        if any(request.metrics.finished_time for request in requests):
            raise ValueError("the sequences ended early; lower decode_steps, or raise max_model_len")
        engine.abort([request.request_id for request in requests])
    return {
        "batch": batch,
        "step_ms": 1000 * statistics.median(sample.total() for sample in samples),
        **{
            part: statistics.median(sample[part] / sample.total() for sample in samples)
            for part in (*_PARTS, "other")
        },
        "host": statistics.median(1 - sample["model"] / sample.total() for sample in samples),
    }


@contextlib.contextmanager
def _device_waits_as_model(watch: _Stopwatch, runner: Any) -> Iterator[None]:
    """A GPU runs the model while the host waits for a step's result."""
    with contextlib.ExitStack() as stack:
        if runner.context.device.type == "cuda":
            submit = runner.submit

            def timed_submit(step: Any) -> Any:
                sampled = submit(step)
                stack.enter_context(watch.timing("model", sampled, "_read_token_ids"))
                return sampled

            runner.submit = timed_submit
            stack.callback(delattr, runner, "submit")
        yield


def _adding_costs(engine: "Engine", lengths: list[int], rounds: int) -> list[dict[str, float]]:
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
    engine: "Engine", count: int, rng: random.Random, streams: bool = False, max_tokens: int | None = 1
) -> list[Any]:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    vocabulary, requests = range(engine.runner.vocab_size), []
    for _ in range(count):
        request = engine.requests.create(
            {"prompt_token_ids": rng.choices(vocabulary, k=_PROMPT_TOKENS)}, params
        )
        engine.add(request, lambda _: None, streams)
        requests.append(request)
    return requests
