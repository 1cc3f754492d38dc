"""compiled-llm bench throughput: requests and tokens a second, with every request waiting from the start."""

import argparse
import math
import random
from typing import Literal

from compilation.options import config, option
from compiled_llm.bench.offline import OfflineOptions, report, time_requests
from compiled_llm.bench.workloads import Request, make_requests
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats


@config
class ThroughputOptions:
    """The requests."""

    dataset_name: Literal["random"] = option("random", "Prompts are random token ids.", shapes_code=False)
    num_prompts: int = option(1000, "Requests.", shapes_code=False, minimum=1)
    input_len: int = option(1024, "Tokens in a prompt, after its prefix.", shapes_code=False, minimum=1)
    output_len: int = option(128, "Tokens in an output.", shapes_code=False, minimum=1)
    prefix_len: int = option(0, "Tokens that all prompts begin with.", shapes_code=False, minimum=0)
    random_input_len: int | None = option(None, "Replaces --input-len.", shapes_code=False, minimum=1)
    random_output_len: int | None = option(None, "Replaces --output-len.", shapes_code=False, minimum=1)
    random_prefix_len: int | None = option(None, "Replaces --prefix-len.", shapes_code=False, minimum=0)
    random_range_ratio: float = option(
        0.0, "Lengths vary by up to this share, either way.", shapes_code=False, minimum=0, maximum=1
    )


class ThroughputArgs(EngineArgs):
    extra_configs = (ThroughputOptions, OfflineOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, ThroughputArgs)


def draw_requests(load: ThroughputOptions, vocab_size: int, rng: random.Random) -> list[Request]:
    def near(length: int) -> int:
        reach = math.floor(length * load.random_range_ratio)
        return rng.randint(max(length - reach, 1), length + reach)

    prompt, output = load.random_input_len or load.input_len, load.random_output_len or load.output_len
    shared = load.prefix_len if load.random_prefix_len is None else load.random_prefix_len
    prefix = rng.choices(range(vocab_size), k=shared)
    requests = make_requests([(near(prompt), near(output)) for _ in range(load.num_prompts)], vocab_size, rng)
    return [Request(prefix + request.prompt, request.output_tokens) for request in requests]


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench import contenders
    from compiled_llm.explain import machine

    args = read_engine_arguments(namespace, ThroughputArgs)
    silence_stats(args)
    load, options = args.build(ThroughputOptions), args.build(OfflineOptions)
    options.check_output()
    with CompiledLLM.from_engine_args(args) as llm:
        model = llm.config.model_config
        requests = draw_requests(load, contenders.vocab_size(llm), random.Random(model.seed))
        time_requests(llm, [Request(requests[0].prompt, 1)], options)  # to warm up
        seconds = time_requests(llm, requests, options, use_tqdm=True)
        facts = {"model": model.model, **machine.identify(llm.config.device_config.device)}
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
    table = {
        name: f"{value:.2f}" if isinstance(value, float) else str(value) for name, value in result.items()
    }
    report(result, table, options)
