"""compiled-llm bench latency: the time of one batch, from start to end."""

import argparse
import random
import statistics
import sys

from tqdm import trange

from compilation.options import config, option
from compiled_llm.bench.offline import OfflineOptions, report, time_requests
from compiled_llm.bench.workloads import make_requests
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats

_PERCENTILES = (10, 25, 50, 75, 90, 99)


@config
class LatencyOptions:
    """The batch, which has new random tokens in every run."""

    input_len: int = option(32, "Tokens in a prompt.", shapes_code=False, minimum=1)
    output_len: int = option(128, "Tokens in an output.", shapes_code=False, minimum=1)
    batch_size: int = option(8, "Prompts in the batch.", shapes_code=False, minimum=1)
    num_iters_warmup: int = option(10, "Runs that are not timed.", shapes_code=False, minimum=0)
    num_iters: int = option(30, "Timed runs.", shapes_code=False, minimum=1)


class LatencyArgs(EngineArgs):
    extra_configs = (LatencyOptions, OfflineOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, LatencyArgs)


def run(namespace: argparse.Namespace) -> None:
    import numpy as np

    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench import contenders
    from compiled_llm.explain import machine

    args = read_engine_arguments(namespace, LatencyArgs)
    silence_stats(args)
    batch, options = args.build(LatencyOptions), args.build(OfflineOptions)
    options.check_output()
    with CompiledLLM.from_engine_args(args) as llm:
        model = llm.config.model_config
        lengths, rng = [(batch.input_len, batch.output_len)] * batch.batch_size, random.Random(model.seed)
        latencies = [
            time_requests(llm, make_requests(lengths, contenders.vocab_size(llm), rng), options)
            for _ in trange(batch.num_iters_warmup + batch.num_iters, unit="run", file=sys.stderr)
        ][batch.num_iters_warmup :]
        facts = {"model": model.model, **machine.identify(llm.config.device_config.device)}
    mean = statistics.fmean(latencies)
    percentiles = {str(rank): float(np.percentile(latencies, rank)) for rank in _PERCENTILES}
    table = {"mean": mean, **{f"p{rank}": seconds for rank, seconds in percentiles.items()}}
    report(
        {**facts, "avg_latency": mean, "latencies": latencies, "percentiles": percentiles},
        {**facts, **{name: f"{seconds:.4f} s" for name, seconds in table.items()}},
        options,
    )
