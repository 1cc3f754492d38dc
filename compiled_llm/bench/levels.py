"""compiled-llm bench levels: what each level, and each part of the default one, contributes."""

import argparse
import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from compilation.config import PassConfig
from compilation.options import config, option, options_of
from compiled_llm.bench.alternation import Contender, Row, print_rows, summarise, time_rounds, warm_up
from compiled_llm.bench.options import RoundOptions, WorkloadOptions
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM

_PASSES = {f"no_{name}": name for name in options_of(PassConfig)}
# What each changes in the default engine, against which all are measured.
_ENGINES: dict[str, dict[str, Any]] = {
    "O0": {"optimization_level": 0},
    "eager_kernels": {"enforce_eager": True},
    "O1": {"optimization_level": 1},
    "O3": {"optimization_level": 3},
    "no_graphs": {"compilation_config.cudagraph_mode": "NONE"},
    "small_pool": {"num_gpu_blocks_override": 640},
    "just_compiled": {"compilation_config.enable_cache": False},
    **{variant: {f"compilation_config.pass_config.{name}": False} for variant, name in _PASSES.items()},
}
_VARIANTS = (*_ENGINES, "sampling", "busy_core")
_Variant: Any = Literal[_VARIANTS]


@config
class VariantOptions:
    """What to set beside -O2."""

    variants: list[_Variant] = option(
        list(_VARIANTS),
        "Each is an engine of its own, but for sampling, which is -O2 at temperature 0.8 and top-p 0.95, and "
        "busy_core, which is -O2 beside a process that keeps one core busy.",
        shapes_code=False,
    )


class LevelsArgs(EngineArgs):
    extra_configs = (VariantOptions, WorkloadOptions, RoundOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, LevelsArgs)


def run(namespace: argparse.Namespace) -> None:
    """The variants alternate with -O2 one after another, so that only two engines exist at a time."""
    from compiled_llm.bench import contenders
    from compiled_llm.explain import machine

    args = read_engine_arguments(namespace, LevelsArgs)
    silence_stats(args)
    variants, rounds = args.build(VariantOptions).variants, args.build(RoundOptions)
    workloads = args.build(WorkloadOptions).workloads
    with _start(args, {}) as default:
        base, vocab_size = contenders.engine(default), contenders.vocab_size(default)
        skipped = [name for name in variants if name in _PASSES and _does_nothing(default, _PASSES[name])]
        if not (variants := [name for name in dict.fromkeys(variants) if name not in skipped]):
            raise ValueError(
                f"nothing is left to time: {', '.join(skipped)} would change nothing in this model"
            )
        base_times: dict[str, list[float]] = {workload: [] for workload in workloads}
        others: list[Row] = []
        for name in variants:
            with _variant(name, args, default) as contender:
                warm_up([base, contender], vocab_size)
                timed = time_rounds({"O2": base, name: contender}, workloads, rounds.rounds, vocab_size)
            for workload, times in timed.items():
                base_times[workload] += times["O2"]
                others.append(summarise(workload, times)[1])
        facts = {"model": default.config.model_config.model, "skipped": skipped}
        facts |= machine.describe(default.config.device_config.device)
    rows = []
    for workload, seconds in base_times.items():
        rows += summarise(workload, {"O2": seconds}) + [row for row in others if row.workload == workload]
    print_rows(rows, facts, rounds.json)


def _start(args: LevelsArgs, changes: dict[str, Any]) -> "CompiledLLM":
    from compiled_llm.api.llm import CompiledLLM

    changed = copy.copy(args)
    for name, value in {"optimization_level": 2, **changes}.items():
        setattr(changed, name, value)
    return CompiledLLM.from_engine_args(changed)


def _does_nothing(llm: "CompiledLLM", pass_name: str) -> bool:
    enabled = getattr(llm.config.compilation_config.pass_config, pass_name)
    return not enabled or llm.compile_report().pass_matches.get(pass_name) == 0


@contextlib.contextmanager
def _variant(name: str, args: LevelsArgs, default: "CompiledLLM") -> Iterator[Contender]:
    from compiled_llm.bench import contenders

    if name == "sampling":
        yield contenders.engine(default, 0.8, 0.95)
    elif name == "busy_core":
        yield contenders.beside_a_busy_core(contenders.engine(default))
    else:
        with _start(args, _ENGINES[name]) as llm:
            yield contenders.engine(llm)
