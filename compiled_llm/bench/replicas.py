"""compiled-llm bench replicas: replicas behind one endpoint, against a server with one engine."""

import contextlib
import functools
import random

from compiled_llm.bench.alternation import ROW_COLUMNS, summarise, take_turns
from compiled_llm.bench.contenders import seconds_of
from compiled_llm.bench.options import ReplicaBenchOptions, ReplicasArgs, RoundOptions
from compiled_llm.bench.own_server import own_server
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.bench.serve_client import VOCAB_SIZE
from compiled_llm.bench.workloads import WARM_UP, WORKLOADS, make_requests


def run(args: ReplicasArgs) -> None:
    options, rounds = args.build(ReplicaBenchOptions), args.build(RoundOptions)
    if (size := args.set_default("data_parallel_size", 2)) < 2:
        raise ValueError(
            "data_parallel_size must be at least 2, as the replicas are compared with one engine"
        )
    rng, servers, lengths = random.Random(0), {}, WORKLOADS["mixed"] * options.copies
    with contextlib.ExitStack() as stack:
        # The first is the one that the other's time is divided by, so that the ratio is the gain.
        for name, count in ((f"{size} replicas", size), ("one engine", 1)):
            server = own_server(args.changed(data_parallel_size=count), OMP_NUM_THREADS=str(options.threads))
            client = stack.enter_context(server)
            client.stream_all(make_requests(WARM_UP * size, VOCAB_SIZE, rng))
            servers[name] = functools.partial(seconds_of, client.stream_all)
        tasks = [make_requests(lengths, VOCAB_SIZE, rng) for _ in range(rounds.rounds)]
        rows = summarise("mixed", take_turns("mixed", servers, tasks))
    facts = {**facts_of(args.create_engine_config()), "threads": options.threads, "requests": len(lengths)}
    print_report({**facts, "rows": rows}, rounds.json, rows=ROW_COLUMNS)
