"""compiled-llm bench speculation: an engine with its speculative_config, against one without."""

import functools
import random
import time
from typing import Any

import numpy as np

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.alternation import SPREAD, summarise, take_turns
from compiled_llm.bench.contenders import vocab_size
from compiled_llm.bench.options import BenchArgs, RoundOptions, SpeculationOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.bench.speculation_prompts import CHATS, EDITS
from compiled_llm.bench.workloads import WORKLOADS, make_requests
from compiled_llm.requests.sampling_params import SamplingParams

_COUNTERS = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
# The prompts and the parameters of one call of generate.
Call = tuple[Any, SamplingParams]
_COLUMNS = {
    "workload": "{workload}",
    "off, s": "{seconds_off:.3f}",
    "on, s": "{seconds_on:.3f}",
    "speed-up (least to greatest)": SPREAD,
    "tokens": "{output_tokens:d}",
    "drafted": "{num_draft_tokens:d}",
    "accepted": "{acceptance_rate:.0%}",
    "same output": "{same_output}",
}


def run(args: BenchArgs) -> None:
    args.set_default("speculative_config", {"method": "ngram"})
    options, rounds = args.build(SpeculationOptions), args.build(RoundOptions)
    plain = args.without("speculative_config")
    with CompiledLLM.from_engine_args(plain) as off, CompiledLLM.from_engine_args(args) as on:
        for llm in (off, on):
            llm.generate("Hello", SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        rows = [_compare({"off": off, "on": on}, name, options, rounds.rounds) for name in options.workloads]
    keys = {
        key: value for key, value in on.config.to_dict()["speculative_config"].items() if value is not None
    }
    print_report(
        {**facts_of(on.config), "speculative_config": keys, "rows": rows}, rounds.json, rows=_COLUMNS
    )


def _compare(
    engines: dict[str, CompiledLLM], workload: str, options: SpeculationOptions, rounds: int
) -> dict[str, Any]:
    """Seconds are those of a round, prompts included. Tokens are counted over all rounds."""
    tokens: dict[str, list[list[int]]] = {name: [] for name in engines}

    def generate(name: str, call: Call) -> float:
        engines[name].reset_prefix_cache()
        start = time.perf_counter()
        outputs = engines[name].generate(*call, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens[name] += [output.outputs[0].token_ids for output in outputs]
        return seconds

    before, rng = _counts(engines["on"]), random.Random(0)
    calls = [call for _ in range(rounds) for call in _calls(engines["on"], workload, options, rng)]
    by_call = take_turns(workload, {name: functools.partial(generate, name) for name in engines}, calls)
    times = {name: np.reshape(by_call[name], (rounds, -1)).sum(1).tolist() for name in ("on", "off")}
    counts = {name: count - before[name] for name, count in _counts(engines["on"]).items()}
    on, off = summarise(workload, times)
    drafted = counts["num_draft_tokens"]
    return {
        "workload": workload,
        "seconds_off": off.seconds,
        "seconds_on": on.seconds,
        **{name: value for name, value in vars(off).items() if name.startswith("ratio")},
        "output_tokens": sum(map(len, tokens["on"])),
        **counts,
        "acceptance_rate": counts["num_accepted_tokens"] / drafted if drafted else None,
        "same_output": tokens["on"] == tokens["off"],
    }


def _calls(llm: CompiledLLM, workload: str, options: SpeculationOptions, rng: random.Random) -> list[Call]:
    if workload == "batch":
        requests = make_requests(WORKLOADS["batch"], vocab_size(llm), rng)
        params = SamplingParams(temperature=0, max_tokens=requests[0].output_tokens, ignore_eos=True)
        return [([{"prompt_token_ids": request.prompt} for request in requests], params)]
    texts = (EDITS if workload == "edit" else CHATS)[: options.num_prompts]
    params = SamplingParams(temperature=0, max_tokens=options.output_len)
    return [(llm.render_chat([{"role": "user", "content": text}]), params) for text in texts]


def _counts(llm: CompiledLLM) -> dict[str, int]:
    return {name: getattr(llm.engine.stats.drafts, name) for name in _COUNTERS}
