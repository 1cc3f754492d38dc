"""compiled-llm bench ranks: one rank against several, which share the same cores or have a GPU each."""

from compilation.options import options_of
from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.alternation import ROW_COLUMNS, alternate
from compiled_llm.bench.options import BenchArgs, RoundOptions, WorkloadOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.config.parallel import ParallelConfig
from model_executor.control import GetWeightBytes

# Holds any workload, and leaves room on the first GPU for the second engine.
_POOL_BLOCKS = 1024


def undivided(args: BenchArgs) -> BenchArgs:
    """The engine to compare with. It also limits the pools of both."""
    if not args.explicit_settings().is_explicit("kv_cache_memory_bytes"):
        args.set_default("num_gpu_blocks_override", _POOL_BLOCKS)
    return args.without(*options_of(ParallelConfig))


def run(args: BenchArgs) -> None:
    workloads, rounds = args.build(WorkloadOptions).workloads, args.build(RoundOptions)
    has_stages = args.explicit_settings()["pipeline_parallel_size"] > 1
    args.set_default("tensor_parallel_size", 1 if has_stages else 2)
    if (size := args.build(ParallelConfig).world_size) == 1:
        raise ValueError("tensor_parallel_size is what to compare with one rank, so it must be at least 2")
    alone = undivided(args)
    # The several come first, since the model may refuse this size.
    with CompiledLLM.from_engine_args(args) as several, CompiledLLM.from_engine_args(alone) as one:
        field = {"1_rank": contenders.engine(one), f"{size}_ranks": contenders.engine(several)}
        result = {
            **facts_of(one.config),
            "backend": several.config.parallel_config.distributed_executor_backend,
            "weight_bytes_of_one_rank": sum(one.control(GetWeightBytes())),
            "weight_bytes_by_rank": several.control(GetWeightBytes()),
            "rows": alternate(field, workloads, rounds.rounds, contenders.vocab_size(one)),
        }
    print_report(result, rounds.json, rows=ROW_COLUMNS)
