"""compiled-llm bench prefix: requests that arrive together with a common prefix, against one of them."""

import random

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.alternation import ROW_COLUMNS, summarise, take_turns, warm_up
from compiled_llm.bench.options import BenchArgs, PrefixOptions, RoundOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.bench.workloads import Request, make_requests


def run(args: BenchArgs) -> None:
    load, rounds = args.build(PrefixOptions), args.build(RoundOptions)
    with CompiledLLM.from_engine_args(args) as llm:
        engine, vocab_size, rng = contenders.engine(llm), contenders.vocab_size(llm), random.Random(0)
        warm_up([engine], vocab_size)
        tasks = []
        for _ in range(rounds.rounds):
            prefix = rng.choices(range(vocab_size), k=load.prefix_len)
            endings = make_requests([(load.input_len, 1)] * load.num_prompts, vocab_size, rng)
            tasks.append([Request(prefix + ending.prompt, 1) for ending in endings])
        field = {"1 request": lambda task: engine(task[:1]), f"{load.num_prompts} requests": engine}
        result = {**facts_of(llm.config), "rows": summarise("prefix", take_turns("prefix", field, tasks))}
    print_report(result, rounds.json, rows=ROW_COLUMNS)
