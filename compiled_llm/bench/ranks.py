"""compiled-llm bench ranks: one rank against several, which share the same cores or have a GPU each."""

import argparse
import contextlib
import copy

from compiled_llm.bench.alternation import alternate, print_rows
from compiled_llm.bench.options import RoundOptions, WorkloadOptions
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats

# Holds any workload, and leaves room on the first GPU for the second engine.
_POOL_BLOCKS = 1024


class RanksArgs(EngineArgs):
    extra_configs = (WorkloadOptions, RoundOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, RanksArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench import contenders
    from compiled_llm.executor.ranks import RanksRunner
    from compiled_llm.explain import machine
    from model_executor.control import GetWeightBytes
    from model_executor.runner.runner import ModelRunner

    args = read_engine_arguments(namespace, RanksArgs)
    silence_stats(args)
    settings, rounds = args.explicit_settings(), args.build(RoundOptions)
    size = settings["tensor_parallel_size"] if settings.is_explicit("tensor_parallel_size") else 2
    if size == 1:
        raise ValueError("tensor_parallel_size is what to compare with one rank, so it must be at least 2")
    if not any(map(settings.is_explicit, ("num_gpu_blocks_override", "kv_cache_memory_bytes"))):
        args.num_gpu_blocks_override = _POOL_BLOCKS
    alone = copy.copy(args)
    args.tensor_parallel_size, alone.tensor_parallel_size = size, 1
    alone.distributed_executor_backend, alone.ray_address = "uni", None
    with contextlib.ExitStack() as stack:
        # First, since the model may refuse this size.
        several = stack.enter_context(CompiledLLM.from_engine_args(args))
        one = stack.enter_context(CompiledLLM.from_engine_args(alone))
        ranks, runner = several._engine.runner, one._engine.runner
        assert isinstance(ranks, RanksRunner) and isinstance(runner, ModelRunner)
        field = {"1_rank": contenders.engine(one), f"{size}_ranks": contenders.engine(several)}
        facts = {
            "model": one.config.model_config.model,
            **machine.describe(one.config.device_config.device),
            "backend": several.config.parallel_config.distributed_executor_backend,
            "weight_bytes_of_one_rank": sum(parameter.nbytes for parameter in runner.model.parameters()),
            "weight_bytes_by_rank": ranks.control(GetWeightBytes()),
        }
        workloads = args.build(WorkloadOptions).workloads
        print_rows(alternate(field, workloads, rounds.rounds, runner.vocab_size), facts, rounds.json)
