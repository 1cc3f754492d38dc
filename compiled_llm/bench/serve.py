"""compiled-llm bench serve: what streaming clients get from a server, beside the offline engine."""

import contextlib
import json
import random
import statistics
import time
from typing import Any

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.options import ServeArgs, ServeBenchOptions
from compiled_llm.bench.own_server import own_server
from compiled_llm.bench.report import aligned
from compiled_llm.bench.serve_client import VOCAB_SIZE, Client, Timing
from compiled_llm.bench.workloads import make_requests
from compiled_llm.config.server import ServerConfig

_PERCENTILES = (50, 90, 99)


def run(args: ServeArgs) -> None:
    options, settings, llm = args.build(ServeBenchOptions), args.explicit_settings(), None
    with contextlib.ExitStack() as stack:
        if options.base_url is not None:
            client = Client(options.base_url, args.build(ServerConfig).api_keys(), settings["model"])
        else:
            client = stack.enter_context(own_server(args))
            if settings["data_parallel_size"] == 1:  # replicas have no offline engine to be compared with
                llm = stack.enter_context(CompiledLLM.from_engine_args(args))
        report = _measure(options, client, llm)
    table = {name.replace("_", " "): _shown(value) for name, value in report.items()}
    print(json.dumps(report, indent=2) if options.json else aligned(table))


def _measure(options: ServeBenchOptions, client: Client, llm: CompiledLLM | None) -> dict[str, Any]:
    served, offline, timings = [], [], list[Timing]()
    lengths, clients = (
        [(options.input_len, options.output_len)] * options.num_prompts,
        options.max_concurrency,
    )
    for repetition in range(options.repetitions + 1):
        # New prompts each time, or the prefix cache would answer.
        requests = make_requests(lengths, VOCAB_SIZE, random.Random())
        if llm is not None:
            # No more at a time than there are clients, so that both sides can form the same batches.
            batches = (requests[first : first + clients] for first in range(0, len(requests), clients))
            offline.append(sum(map(contenders.engine(llm), batches)))
        start = time.perf_counter()
        new_timings = client.stream_all(requests, clients)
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


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{rank}": 1000 * ordered[len(ordered) * rank // 100] for rank in _PERCENTILES if ordered}


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{name} {number:.1f}" for name, number in value.items())
    return "  ".join(f"{number:.4g}" for number in (value if isinstance(value, list) else [value]))
