"""compiled-llm bench speculation: an engine with its speculative_config, against one without."""

import argparse
import contextlib
import json
import random
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

from compilation.options import config, option
from compilation.progress import progress
from compiled_llm.bench.alternation import summarise
from compiled_llm.bench.options import RoundOptions
from compiled_llm.bench.speculation_prompts import CHATS, EDITS
from compiled_llm.bench.workloads import WORKLOADS, make_requests
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.settings import Settings
from compiled_llm.requests.sampling_params import SamplingParams

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM

_COUNTERS = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
# The prompts and the parameters of one call of generate.
Call = tuple[Any, SamplingParams]


@config
class SpeculationOptions:
    """What to run."""

    workloads: list[Literal["edit", "chat", "batch"]] = option(
        ["edit", "chat", "batch"],
        "edit and chat are greedy, one prompt at a time; batch is the standard workload.",
        shapes_code=False,
    )
    num_prompts: int = option(
        3, "Prompts of edit and of chat in a round.", shapes_code=False, minimum=1, maximum=3
    )
    output_len: int = option(160, "Most tokens in an answer of edit and chat.", shapes_code=False, minimum=1)


class SpeculationArgs(EngineArgs):
    extra_configs = (SpeculationOptions, RoundOptions)


class _PlainArgs(SpeculationArgs):
    def explicit_settings(self) -> Settings:
        settings = super().explicit_settings()
        settings.unset("speculative_config")  # wherever it came from
        return settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, SpeculationArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.explain import machine

    on, off = (read_engine_arguments(namespace, kind) for kind in (SpeculationArgs, _PlainArgs))
    if not on.explicit_settings().is_explicit("speculative_config"):
        on.speculative_config = {"method": "ngram"}
    options, rounds = on.build(SpeculationOptions), on.build(RoundOptions)
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, args in {"off": off, "on": on}.items():
            silence_stats(args)
            engines[name] = stack.enter_context(CompiledLLM.from_engine_args(args))
            engines[name].generate("Hello", SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        rows = [_compare(engines, workload, options, rounds.rounds) for workload in options.workloads]
        resolved = engines["on"].config
    keys = resolved.to_dict()["speculative_config"]
    facts = {
        "model": resolved.model_config.model,
        "speculative_config": {key: value for key, value in keys.items() if value is not None},
        **machine.describe(resolved.device_config.device),
    }
    if rounds.json:
        print(json.dumps({**facts, "rows": rows}, indent=2))
        return
    for name, value in facts.items():
        print(f"{name}: {value}")
    print(
        "\nworkload   off, s    on, s  speed-up (least to greatest)  tokens  drafted  accepted  same output"
    )
    for row in rows:
        spread = f"{row['ratio']:.2f} ({row['ratio_low']:.2f} to {row['ratio_high']:.2f})"
        rate = "" if row["acceptance_rate"] is None else f"{row['acceptance_rate']:.0%}"
        print(
            f"{row['workload']:<8} {row['seconds_off']:8.3f} {row['seconds_on']:8.3f}  {spread:<28}  "
            f"{row['output_tokens']:6}  {row['num_draft_tokens']:7}  {rate:>8}  "
            f"{'yes' if row['same_output'] else 'no'}"
        )


def _compare(
    engines: dict[str, "CompiledLLM"], workload: str, options: SpeculationOptions, rounds: int
) -> dict[str, Any]:
    """Seconds are those of a round, prompts included. Tokens are counted over all rounds."""
    times = {name: [0.0] * rounds for name in ("on", "off")}
    tokens: dict[str, list[list[int]]] = {name: [] for name in times}
    before, rng, order = _counts(engines["on"]), random.Random(0), list(times)
    for number in progress(range(rounds), workload, "round"):
        for prompts, params in _calls(engines["on"], workload, options, rng):
            order.reverse()  # Going first or last must favour neither.
            for name in order:
                engines[name].reset_prefix_cache()
                start = time.perf_counter()
                outputs = engines[name].generate(prompts, params, use_tqdm=False)
                times[name][number] += time.perf_counter() - start
                tokens[name] += [output.outputs[0].token_ids for output in outputs]
    counts = {name: count - before[name] for name, count in _counts(engines["on"]).items()}
    on, off = summarise(workload, times)
    drafted = counts["num_draft_tokens"]
    return {
        "workload": workload,
        "seconds_off": off.seconds,
        "seconds_on": on.seconds,
        **{name: value for name, value in asdict(off).items() if name.startswith("ratio")},
        "output_tokens": sum(map(len, tokens["on"])),
        **counts,
        "acceptance_rate": counts["num_accepted_tokens"] / drafted if drafted else None,
        "same_output": tokens["on"] == tokens["off"],
    }


def _calls(llm: "CompiledLLM", workload: str, options: SpeculationOptions, rng: random.Random) -> list[Call]:
    from compiled_llm.bench.contenders import vocab_size

    if workload == "batch":
        requests = make_requests(WORKLOADS["batch"], vocab_size(llm), rng)
        params = SamplingParams(temperature=0, max_tokens=requests[0].output_tokens, ignore_eos=True)
        return [([{"prompt_token_ids": request.prompt} for request in requests], params)]
    texts = (EDITS if workload == "edit" else CHATS)[: options.num_prompts]
    params = SamplingParams(temperature=0, max_tokens=options.output_len)
    return [(llm.render_chat([{"role": "user", "content": text}]), params) for text in texts]


def _counts(llm: "CompiledLLM") -> dict[str, int]:
    return {name: getattr(llm._engine.stats.drafts, name) for name in _COUNTERS}
