"""Chooses what answers `serve` and `run-batch`: one engine, or replicas."""

from contextlib import AbstractContextManager

from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.server.service import Service, running_engine


def running_service(args: EngineArgs) -> AbstractContextManager[Service]:
    if len(args.build(ParallelConfig).replicas) == 1:
        return running_engine(args)
    from compiled_llm.replicas.deployment import deployed  # Imports Ray.

    return deployed(args)
