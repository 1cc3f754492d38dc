"""compiled-llm bench tiers: a long prompt's first token from a folder of blocks, and what a miss costs."""

import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.alternation import ROW_COLUMNS, summarise, take_turns, warm_up
from compiled_llm.bench.options import BenchArgs, RoundOptions, TierOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.requests.sampling_params import SamplingParams
from kv.orders import Orders
from model_executor.transfer.commands import Exchange

_PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=20, detokenize=False)
_PLAIN, _MISS = "no folder", "miss"
_COLUMNS = {
    **ROW_COLUMNS,
    "time relative to the first (least to greatest)": "{ratio:.3f} ({ratio_low:.3f} to {ratio_high:.3f})",
}


def run(args: BenchArgs) -> None:
    load, rounds = args.build(TierOptions), args.build(RoundOptions)
    if parent := args.explicit_settings()["kv_offloading_dir"]:
        os.makedirs(parent, exist_ok=True)
    (_time_misses_in_turns if load.turn_len else _time_whole_prompts)(args, parent, load, rounds)


def _time_whole_prompts(args: BenchArgs, parent: str | None, load: TierOptions, rounds: RoundOptions) -> None:
    """Each measurement has an engine that has just started, so the pool's pages are untouched in all."""
    plain, answers = args.without("kv_offloading_dir"), dict[int, list[Any]]()
    # Of those that do not take turns.
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        stored = args.changed(kv_offloading_dir=folder)

        def first_token(engine_args: BenchArgs, seed: int, hits: bool = False) -> float:
            with CompiledLLM.from_engine_args(engine_args) as llm:
                warm_up([contenders.engine(llm)], vocab_size := contenders.vocab_size(llm))
                prompt = random.Random(f"prompt {seed}").choices(range(vocab_size), k=load.input_len)
                start = time.perf_counter()
                (output,) = llm.generate({"prompt_token_ids": prompt}, _PARAMS, use_tqdm=False)
                seconds = time.perf_counter() - start
                if engine_args is stored and not hits:
                    llm.control(Exchange(Orders(0, finishes_stores=True)))
                    times.setdefault("miss, until all is stored", []).append(time.perf_counter() - start)
                left = load.input_len - (output.num_cached_tokens or 0)
                if hits and left > (llm.config.cache_config.block_size or 0):
                    raise ValueError(f"{left} tokens were not in the folder; raise kv_offloading_dir_size")
            answers.setdefault(seed, []).append(output.outputs[0].logprobs)
            return seconds

        def from_disk(seed: int) -> float:
            _drop_from_page_cache(folder)
            return first_token(stored, seed, hits=True)

        seeds = range(rounds.rounds)
        misses = {
            _PLAIN: lambda seed: first_token(plain, seed),
            _MISS: lambda seed: first_token(stored, seed),
        }
        hits = {"hit, files in memory": lambda seed: first_token(stored, seed, hits=True)}
        hits |= {"hit, files on disk": from_disk} if hasattr(os, "posix_fadvise") else {}
        turns = iter(seeds)

        def time_hits() -> None:
            seed = next(turns)
            for name, contender in hits.items():
                times.setdefault(name, []).append(contender(seed))

        rows = summarise("first token", {**take_turns("tiers", misses, seeds, time_hits), **times})
    result = {
        **facts_of(plain.create_engine_config(), measured=False),
        "prompt tokens": load.input_len,
        "identical log-probabilities": all(each == found[0] for found in answers.values() for each in found),
        "rows": rows,
    }
    print_report(result, rounds.json, rows=_COLUMNS)


def _time_misses_in_turns(
    args: BenchArgs, parent: str | None, load: TierOptions, rounds: RoundOptions
) -> None:
    """Short turns cancel a shared machine's drift. Each waits for its stores, which overstates their cost."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        CompiledLLM.from_engine_args(args.without("kv_offloading_dir")) as without,
        CompiledLLM.from_engine_args(args.changed(kv_offloading_dir=folder)) as storing,
    ):
        engines, vocab_size = {_PLAIN: without, _MISS: storing}, contenders.vocab_size(without)
        warm_up([contenders.engine(llm) for llm in engines.values()], vocab_size)
        times = {name: [0.0] * rounds.rounds for name in engines}
        for seed in range(rounds.rounds):
            prompt = random.Random(f"prompt {seed}").choices(range(vocab_size), k=load.input_len)
            for turn, done in enumerate(range(0, load.input_len, load.turn_len)):
                for name in sorted(engines, reverse=turn % 2 == 1):
                    start = time.perf_counter()
                    part = prompt[: done + load.turn_len]
                    engines[name].generate({"prompt_token_ids": part}, _PARAMS, use_tqdm=False)
                    if name == _MISS:
                        storing.control(Exchange(Orders(0, finishes_stores=True)))
                    times[name][seed] += time.perf_counter() - start
        result = {**facts_of(without.config, measured=False), "prompt tokens": load.input_len}
    print_report({**result, "rows": summarise("in turns", times)}, rounds.json, rows=_COLUMNS)


def _drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
