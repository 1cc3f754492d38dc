"""compiled-llm bench replicas: replicas behind one endpoint, against a server with one engine."""

import argparse
import contextlib
import copy
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from compilation.options import config, option
from compilation.progress import progress
from compiled_llm.bench.alternation import print_rows, summarise
from compiled_llm.bench.options import RoundOptions
from compiled_llm.bench.serve import TOKEN_IDS, own_server
from compiled_llm.bench.serve_client import Client
from compiled_llm.bench.workloads import WARM_UP, WORKLOADS, Request, make_requests
from compiled_llm.config.engine_args import AsyncEngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.server import ServerConfig


@config
class ReplicaBenchOptions:
    """The load: copies of the mixed workload, all streamed at once. --data-parallel-size defaults to 2."""

    copies: int = option(4, "Copies of the workload in a round.", shapes_code=False, minimum=1)
    threads: int = option(1, "CPU threads of each engine.", shapes_code=False, minimum=1)


class ReplicaBenchArgs(AsyncEngineArgs):
    extra_configs = (ReplicaBenchOptions, RoundOptions, *AsyncEngineArgs.extra_configs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, ReplicaBenchArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.explain import machine

    args = read_engine_arguments(namespace, ReplicaBenchArgs)
    silence_stats(args)
    options, rounds, settings = (
        args.build(ReplicaBenchOptions),
        args.build(RoundOptions),
        args.explicit_settings(),
    )
    size = settings["data_parallel_size"] if settings.is_explicit("data_parallel_size") else 2
    if size < 2:
        raise ValueError(
            "data_parallel_size must be at least 2, as the replicas are compared with one engine"
        )
    rng, clients = random.Random(0), {}
    with contextlib.ExitStack() as stack:
        # The first is the one that the other's time is divided by, so that the ratio is the gain.
        for name, count in ((f"{size} replicas", size), ("one engine", 1)):
            own = copy.copy(args)
            own.data_parallel_size = count
            with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(options.threads)):
                url = stack.enter_context(own_server(own))
            clients[name] = Client(url, next(iter(args.build(ServerConfig).api_keys()), None), None)
            clients[name].wait_until_ready()
            _time(clients[name], make_requests(WARM_UP * size, len(TOKEN_IDS), rng))
        times: dict[str, list[float]] = {name: [] for name in clients}
        for number in progress(range(rounds.rounds), "mixed", "round"):
            requests = make_requests(WORKLOADS["mixed"] * options.copies, len(TOKEN_IDS), rng)
            for name in reversed(times) if number % 2 else times:
                times[name].append(_time(clients[name], requests))
    facts = {
        "model": settings["model"],
        **machine.describe(args.create_engine_config().device_config.device),
        "threads": options.threads,
        "requests": len(requests),
    }
    print_rows(summarise("mixed", times), facts, rounds.json)


def _time(client: Client, requests: list[Request]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(lambda request: client.stream(*request), requests))
    return time.perf_counter() - start
