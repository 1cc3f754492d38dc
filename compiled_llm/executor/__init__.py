"""Starts the model's runner: in this process, or one for each rank in processes of their own."""

from compilation.dump import Dump
from compiled_llm.config import EngineConfig
from compiled_llm.engine.engine import Runner


def start_runner(config: EngineConfig) -> Runner:
    dump = Dump(config.compilation_config.debug_dump_path)
    dump.start()
    dump.data("engine_config", config.to_dict())

    from model_executor.runner import ModelRunner  # Imports torch.

    return ModelRunner(config.runner_config())
