"""compiled-llm bench throughput: requests and tokens a second, with every request waiting from the start."""

import math
import random

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.contenders import vocab_size
from compiled_llm.bench.offline import report, timer
from compiled_llm.bench.options import BenchArgs, OfflineOptions, ThroughputOptions
from compiled_llm.bench.report import facts_of
from compiled_llm.bench.workloads import Request, make_requests


def draw_requests(load: ThroughputOptions, vocab_size: int, rng: random.Random) -> list[Request]:
    def near(length: int) -> int:
        reach = math.floor(length * load.random_range_ratio)
        return rng.randint(max(length - reach, 1), length + reach)

    prompt, output = load.random_input_len or load.input_len, load.random_output_len or load.output_len
    shared = load.prefix_len if load.random_prefix_len is None else load.random_prefix_len
    prefix = rng.choices(range(vocab_size), k=shared)
    requests = make_requests([(near(prompt), near(output)) for _ in range(load.num_prompts)], vocab_size, rng)
    return [Request(prefix + request.prompt, request.output_tokens) for request in requests]


def run(args: BenchArgs) -> None:
    load, options = args.build(ThroughputOptions), args.build(OfflineOptions)
    options.check_output()
    with CompiledLLM.from_engine_args(args) as llm:
        requests = draw_requests(load, vocab_size(llm), random.Random(llm.config.model_config.seed))
        timer(llm, options)([Request(requests[0].prompt, 1)])  # to warm up
        seconds = timer(llm, options, use_tqdm=True)(requests)
        facts = facts_of(llm.config, measured=False)
    output_tokens = options.n * sum(request.output_tokens for request in requests)
    tokens = output_tokens + sum(len(request.prompt) for request in requests)
    result = {
        **facts,
        "elapsed_time": seconds,
        "num_requests": len(requests),
        "total_num_tokens": tokens,
        "requests_per_second": len(requests) / seconds,
        "tokens_per_second": tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
    }
    table = {name: f"{value:.2f}" if isinstance(value, float) else value for name, value in result.items()}
    report(result, table, options)
