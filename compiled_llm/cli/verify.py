"""compiled-llm verify"""

import argparse

from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments

# More than the texts take at the usual block sizes. On a GPU, it leaves room for a second runner.
_POOL_BLOCKS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-bisect", action="store_true", help="On a mismatch, do not search for the culprit."
    )
    add_engine_arguments(parser)


def run(namespace: argparse.Namespace) -> int:
    from compiled_llm.api.llm import CompiledLLM

    args = read_engine_arguments(namespace, EngineArgs)
    settings = args.explicit_settings()
    settings.build(ParallelConfig).require_in_process("verify")
    if not any(map(settings.is_explicit, ("num_gpu_blocks_override", "kv_cache_memory_bytes"))):
        args.num_gpu_blocks_override = _POOL_BLOCKS
    with CompiledLLM.from_engine_args(args) as llm:
        report = llm.verify(bisect=not namespace.no_bisect)
    print(report)
    return 0 if report.passed else 1
