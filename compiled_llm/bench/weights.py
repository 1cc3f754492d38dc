"""compiled-llm bench weights: what an update costs, what adapters cost, and what sleep gives back."""

import argparse
import json
from typing import Any, Literal

from compilation.options import config, option
from compiled_llm.bench.options import RoundOptions
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats


@config
class MeasurementOptions:
    """What to measure."""

    measurements: list[Literal["update", "lora", "sleep"]] = option(
        ["update", "lora", "sleep"],
        "update: all weights, in decode steps. lora: the speed of `batch` with four rank-16 adapters on "
        "every projection, against an engine without LoRA. sleep: the memory that level 2 gives back.",
        shapes_code=False,
    )


class WeightsArgs(EngineArgs):
    extra_configs = (MeasurementOptions, RoundOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, WeightsArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench import weights_measurements
    from compiled_llm.explain import machine

    args = read_engine_arguments(namespace, WeightsArgs)
    silence_stats(args)
    wanted, rounds = args.build(MeasurementOptions).measurements, args.build(RoundOptions)
    with CompiledLLM.from_engine_args(args) as llm:
        facts: dict[str, Any] = {
            "model": llm.config.model_config.model,
            **machine.describe(llm.config.device_config.device),
        }
        if "sleep" in wanted:  # first, while the process holds nothing else that might be freed meanwhile
            facts |= weights_measurements.sleep(llm)
        if "lora" in wanted:
            facts |= weights_measurements.lora(llm, args, rounds.rounds)
        if "update" in wanted:
            facts |= weights_measurements.update(llm, rounds.rounds)
    if rounds.json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        print(f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}")
