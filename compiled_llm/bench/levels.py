"""compiled-llm bench levels: what each level, and each part of the default one, contributes."""

import argparse
import contextlib
import copy
from typing import Any, Literal

from compilation.options import config, option
from compiled_llm.bench.alternation import alternate, print_rows
from compiled_llm.bench.options import RoundOptions, WorkloadOptions
from compiled_llm.cli.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.engine_args import EngineArgs

_PASSES = ("fuse_add_rms_norm", "fuse_silu_mul", "fuse_rope_kvcache")
# What each changes in the default engine, against which all are measured.
_VARIANTS: dict[str, dict[str, Any]] = {
    "O0": {"optimization_level": 0},
    "eager_kernels": {"enforce_eager": True},
    "O1": {"optimization_level": 1},
    "O3": {"optimization_level": 3},
    "no_graphs": {"compilation_config.cudagraph_mode": "NONE"},
    "small_pool": {"num_gpu_blocks_override": 640},
    **{f"no_{name}": {f"compilation_config.pass_config.{name}": False} for name in _PASSES},
}
_SAMPLING = "sampling"
_Variant: Any = Literal[(*_VARIANTS, _SAMPLING)]


@config
class VariantOptions:
    """What to set beside -O2."""

    variants: list[_Variant] = option(
        [*_VARIANTS, _SAMPLING],
        "Each is an engine of its own, but for sampling: -O2 at temperature 0.8 and top-p 0.95.",
        shapes_code=False,
    )


class LevelsArgs(EngineArgs):
    extra_configs = (VariantOptions, WorkloadOptions, RoundOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, LevelsArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.bench import contenders, machine
    from compiled_llm.llm import CompiledLLM

    args = read_engine_arguments(namespace, LevelsArgs)
    silence_stats(args)
    variants, rounds = args.build(VariantOptions).variants, args.build(RoundOptions)
    with contextlib.ExitStack() as stack:

        def start(changes: dict[str, Any]) -> CompiledLLM:
            changed = copy.copy(args)
            for name, value in changes.items():
                setattr(changed, name, value)
            return stack.enter_context(CompiledLLM.from_engine_args(changed))

        default = start({"optimization_level": 2})
        field = {"O2": contenders.engine(default)}
        for name in variants:
            sampled = name == _SAMPLING
            field[name] = (
                contenders.engine(default, 0.8, 0.95)
                if sampled
                else contenders.engine(start(_VARIANTS[name]))
            )
        rows = alternate(
            field, args.build(WorkloadOptions).workloads, rounds.rounds, contenders.vocab_size(default)
        )
        facts = {
            "model": default.config.model_config.model,
            **machine.describe(default.config.device_config.device),
        }
        print_rows(rows, facts, rounds.json)
