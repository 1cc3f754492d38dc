"""Starts the model's runner: in this process, or one for each rank in processes of their own."""

from compilation.dump import Dump
from compilation.option_types import ConfigError
from compiled_llm.config import EngineConfig
from compiled_llm.engine.engine import Runner


def start_runner(config: EngineConfig) -> Runner:
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1:
        raise ConfigError(
            f"data_parallel_size is {parallel.data_parallel_size}, but one engine is one replica. "
            "`compiled-llm serve` and `compiled-llm run-batch` start several; elsewhere it must be 1."
        )
    if parallel.tensor_parallel_size > 1:
        raise ConfigError("tensor_parallel_size must be 1")
    dump = Dump(config.compilation_config.debug_dump_path)
    dump.start()
    dump.data("engine_config", config.to_dict())

    from model_executor.runner import ModelRunner  # Imports torch.

    return ModelRunner(config.runner_config())
