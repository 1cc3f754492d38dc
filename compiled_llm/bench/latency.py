"""compiled-llm bench latency: the time of one batch, from start to end."""

import random
import statistics

import numpy as np

from compilation.progress import progress
from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.contenders import vocab_size
from compiled_llm.bench.offline import report, timer
from compiled_llm.bench.options import BenchArgs, LatencyOptions, OfflineOptions
from compiled_llm.bench.report import facts_of
from compiled_llm.bench.workloads import make_requests

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def run(args: BenchArgs) -> None:
    batch, options = args.build(LatencyOptions), args.build(OfflineOptions)
    options.check_output()
    lengths = [(batch.input_len, batch.output_len)] * batch.batch_size
    with CompiledLLM.from_engine_args(args) as llm:
        seconds_for, rng = timer(llm, options), random.Random(llm.config.model_config.seed)
        runs = progress(range(batch.num_iters_warmup + batch.num_iters), "Timing", "run")
        latencies = [seconds_for(make_requests(lengths, vocab_size(llm), rng)) for _ in runs]
        facts = facts_of(llm.config, measured=False)
    del latencies[: batch.num_iters_warmup]
    mean = statistics.fmean(latencies)
    percentiles = {str(rank): float(np.percentile(latencies, rank)) for rank in _PERCENTILES}
    table = {"mean": mean, **{f"p{rank}": seconds for rank, seconds in percentiles.items()}}
    report(
        {**facts, "avg_latency": mean, "latencies": latencies, "percentiles": percentiles},
        {**facts, **{name: f"{seconds:.4f} s" for name, seconds in table.items()}},
        options,
    )
