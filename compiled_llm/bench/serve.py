"""compiled-llm bench serve: what streaming clients get from a server, beside the offline engine."""

import argparse
import contextlib
import json
import random
import socket
import statistics
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from compilation.options import config, option
from compiled_llm.config.engine_args import AsyncEngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.server import ServerConfig

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench.serve_client import Client, Timing

_PERCENTILES = (50, 90, 99)
# Every vocabulary has these ids, and their values do not change the speed.
TOKEN_IDS = range(256)


@config
class ServeBenchOptions:
    """The load: greedy requests on random token ids, which ignore end-of-sequence."""

    base_url: str | None = option(
        None, "A running server, which knows the model as MODEL. Default: start one.", shapes_code=False
    )
    num_prompts: int = option(16, "Requests in a run.", shapes_code=False, minimum=1)
    max_concurrency: int = option(16, "Clients.", shapes_code=False, minimum=1)
    input_len: int = option(128, "Tokens in a prompt.", shapes_code=False, minimum=1)
    output_len: int = option(64, "Tokens in an output.", shapes_code=False, minimum=2)
    repetitions: int = option(3, "Timed runs, after one to warm up.", shapes_code=False, minimum=1)
    json: bool = option(False, "Print JSON instead of a table.", shapes_code=False)


class ServeBenchArgs(AsyncEngineArgs):
    extra_configs = (ServeBenchOptions, *AsyncEngineArgs.extra_configs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, ServeBenchArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench.serve_client import Client

    args = read_engine_arguments(namespace, ServeBenchArgs)
    silence_stats(args)
    options, key = args.build(ServeBenchOptions), next(iter(args.build(ServerConfig).api_keys()), None)
    if options.base_url is not None:
        report = _measure(options, Client(options.base_url, key, args.explicit_settings()["model"]), None)
    else:
        with own_server(args) as url:
            client = Client(url, key, None)
            client.wait_until_ready()
            # Replicas have no offline engine to be compared with.
            replicated = args.explicit_settings()["data_parallel_size"] > 1
            with contextlib.nullcontext() if replicated else CompiledLLM.from_engine_args(args) as llm:
                report = _measure(options, client, llm)
    print(json.dumps(report, indent=2) if options.json else _table(report))


@contextlib.contextmanager
def own_server(args: AsyncEngineArgs) -> Iterator[str]:
    import multiprocessing

    from compiled_llm.server.launch import listen, url_of

    # A mistake in the flags should show here, as one message, and not in the other process.
    args.create_engine_config()
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(args, listener))
        process.start()
    try:
        yield url
    finally:
        process.terminate()
        process.join()


def _serve(args: AsyncEngineArgs, listener: socket.socket) -> None:
    from compiled_llm.server.launch import serve
    from compiled_llm.server.service import running_engine as start

    if args.explicit_settings()["data_parallel_size"] > 1:
        from compiled_llm.replicas.deployment import deployed as start
    try:
        serve(args.build(ServerConfig), start(args), listener)
    except ValueError as error:
        raise SystemExit(f"the server cannot start: {error}") from None


def _measure(options: ServeBenchOptions, client: "Client", llm: "CompiledLLM | None") -> dict[str, Any]:
    served: list[float] = []
    offline: list[float] = []
    timings: list[Timing] = []
    for repetition in range(options.repetitions + 1):
        # New prompts each time, or the prefix cache would answer.
        prompts = [random.choices(TOKEN_IDS, k=options.input_len) for _ in range(options.num_prompts)]
        if llm is not None:
            offline.append(_time_offline(llm, prompts, options))
        start = time.perf_counter()
        new_timings = client.stream_all(prompts, options.output_len, options.max_concurrency)
        served.append(time.perf_counter() - start)
        if repetition:
            timings += new_timings
    served, offline = served[1:], offline[1:]
    num_tokens = options.num_prompts * options.output_len
    report = {
        "clients": options.max_concurrency,
        "requests_per_second": options.num_prompts / statistics.median(served),
        "output_tokens_per_second": num_tokens / statistics.median(served),
        "time_to_first_token_ms": _percentiles([timing.first_token for timing in timings]),
        "inter_token_latency_ms": _percentiles([gap for timing in timings for gap in timing.gaps]),
        "served_seconds": served,
    }
    if offline:
        report["offline_seconds"] = offline
        report["offline_output_tokens_per_second"] = num_tokens / statistics.median(offline)
        report["served_to_offline"] = statistics.median(a / b for a, b in zip(offline, served, strict=True))
    return report


def _time_offline(llm: "CompiledLLM", prompts: list[list[int]], options: ServeBenchOptions) -> float:
    from compiled_llm.requests.sampling_params import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=options.output_len, ignore_eos=True)
    start = time.perf_counter()
    # No more at a time than there are clients, so that both sides can form the same batches.
    for first in range(0, len(prompts), options.max_concurrency):
        llm.generate(prompts[first : first + options.max_concurrency], params, use_tqdm=False)
    return time.perf_counter() - start


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{rank}": 1000 * ordered[len(ordered) * rank // 100] for rank in _PERCENTILES if ordered}


def _table(report: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return "  ".join(f"{name} {number:.1f}" for name, number in value.items())
        return "  ".join(f"{number:.4g}" for number in (value if isinstance(value, list) else [value]))

    width = max(map(len, report))
    return "\n".join(f"{name.replace('_', ' '):<{width}}  {show(value)}" for name, value in report.items())
