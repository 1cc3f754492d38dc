"""Starts the model's runner: in this process, or one for each rank in processes of their own."""

from compilation.dump import Dump
from compilation.errors import ConfigError
from compiled_llm.config.engine import EngineConfig
from model_executor.control import Runner


def start_runner(config: EngineConfig) -> Runner:
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1:
        raise ConfigError(
            f"data_parallel_size is {parallel.data_parallel_size}, but one engine is one replica. "
            "`compiled-llm serve` and `compiled-llm run-batch` start several; elsewhere it must be 1."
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

    parallel, runner_config = config.parallel_config, config.runner_config()
    size, device = parallel.tensor_parallel_size, config.device_config.device
    if parallel.distributed_executor_backend == "ray":
        from compiled_llm.executor.actors import RayExecutor

        return RanksRunner(runner_config, RayExecutor(size, device, parallel.ray_address))
    return RanksRunner(runner_config, ProcessExecutor(size, device))
