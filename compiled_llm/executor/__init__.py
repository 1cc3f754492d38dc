"""Starts the model's runner: in this process, or one for each rank in processes of their own."""

import dataclasses
import logging

from compilation.dump import Dump
from compilation.errors import ConfigError
from compiled_llm.config.engine import EngineConfig
from model_executor.config import ShardConfig
from model_executor.control import Runner

logger = logging.getLogger(__name__)


def start_runner(config: EngineConfig) -> Runner:
    parallel = config.parallel_config
    if len(parallel.replicas) > 1:
        raise ConfigError(
            f"data_parallel_size is {parallel.data_parallel_size}, but one engine is one replica. "
            "`compiled-llm serve` and `compiled-llm run-batch` start several; elsewhere it must be 1."
        )
    if parallel.node_in_replica:
        raise ConfigError(
            f"node_rank {parallel.node_rank} runs only ranks for the engine on another node; "
            "start it with `compiled-llm serve --headless`"
        )
    dump = Dump(config.compilation_config.debug_dump_path)
    dump.start()
    dump.data("engine_config", config.to_dict())
    if not parallel.in_process:
        return _start_ranks(config)

    from model_executor.runner.startup import build_runner  # Imports torch.

    return build_runner(config.runner_config())


def _start_ranks(config: EngineConfig) -> Runner:
    from compiled_llm.executor.processes import ProcessExecutor
    from compiled_llm.executor.ranks import RanksRunner

    parallel, device = config.parallel_config, config.device_config.device
    shard = ShardConfig(size=parallel.tensor_parallel_size, partition=parallel.stage_layers)
    runner_config = dataclasses.replace(config.runner_config(), shard=shard)
    if shard.partition:
        logger.info("The stages hold %s layers.", ", ".join(map(str, shard.partition)))
    if parallel.distributed_executor_backend == "ray":
        from compiled_llm.executor.actors import RayExecutor

        return RanksRunner(runner_config, RayExecutor(parallel, device))
    if parallel.nodes_per_replica > 1:
        from compiled_llm.executor.nodes import NodesExecutor

        return RanksRunner(runner_config, NodesExecutor(parallel, device))
    return RanksRunner(runner_config, ProcessExecutor(range(parallel.world_size), device))
