"""One rank's runner, and its answers to the engine's messages."""

import dataclasses
import functools
import pickle
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from compilation.dump import Dump
from compiled_llm.config.logs import configure_rank_logging
from compiled_llm.executor.interface import Place
from compiled_llm.executor.step_changes import StepChanges, StepReceiver
from compiled_llm.plugins import load_plugins
from kv.host_share import share_host
from kv.specs import PoolSize
from model_executor.config import RunnerConfig
from model_executor.control import Command, SubmittedStep, T
from model_executor.step import Step, StepResult


class Started(NamedTuple):
    pools: list[PoolSize]
    vocab_size: int
    overlaps: bool


class Rank:
    """A message names one of these methods. Torch is imported late, once the environment is complete."""

    def __init__(self, rank: int) -> None:
        self._rank, self._steps = rank, StepReceiver()
        self._submit: Callable[[Step], SubmittedStep]
        self._submitted: dict[int, SubmittedStep] = {}

    def answer(self, message: bytes) -> bytes:
        """The method's result, or the exception that it raised."""
        try:
            method, arguments = pickle.loads(message)
            return pickle.dumps(getattr(self, method)(*arguments), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            return pickle.dumps(self._portable(error))

    def listen(self, places: list[Place]) -> tuple[str, int] | None:
        """Rank 0 says where the ranks will meet."""
        from model_executor.distributed.group import open_store

        if self._rank:
            return None
        self._store = open_store(places[0].host)
        return places[0].host, self._store.port

    def sample_weights(self, config: RunnerConfig) -> list[tuple[int, str]]:
        from model_executor.checkpoint import Checkpoint
        from model_executor.checkpoint.fingerprint import WeightFiles

        options = config.model
        checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
        return WeightFiles(checkpoint).samples

    def start(
        self, config: RunnerConfig, places: list[Place], store: tuple[str, int], log_level: int, replicas: int
    ) -> Started:
        """`replicas` is how many engines share a machine, this one included."""
        import torch

        from model_executor.distributed.group import join_group
        from model_executor.distributed.stages import StageLinks
        from model_executor.runner.stage import run_stage
        from model_executor.runner.startup import build_runner

        configure_rank_logging(self._rank, log_level)
        load_plugins()
        stage, within = divmod(self._rank, config.shard.size)
        place, shard = places[self._rank], dataclasses.replace(config.shard, rank=within, stage=stage)
        self._reports = shard.is_last_stage and not within
        torch.set_num_threads(place.threads)
        share_host(replicas * sum(other.host == place.host for other in places))
        if config.device.device == "cuda":
            torch.cuda.set_device(place.gpu)
        join_group(shard, store, place.host, config.device.device)
        compilation = config.compilation
        if compilation.debug_dump_path:
            folder = str(Path(compilation.debug_dump_path, f"rank_{self._rank}"))
            compilation = dataclasses.replace(compilation, debug_dump_path=folder)
            Dump(folder).start()
        self._runner = runner = build_runner(
            dataclasses.replace(config, shard=shard, compilation=compilation)
        )
        self._submit = runner.submit
        if shard.partition:
            self._submit = functools.partial(run_stage, runner, neighbours=StageLinks(shard))
        runner.profiler.name += f"-rank{self._rank}"
        return Started(runner.pools, runner.vocab_size, runner.overlaps)

    def run(self, changes: StepChanges) -> StepResult | None:
        sampled = self._submit(self._steps.receive(changes))
        return sampled.result() if self._reports else None

    def submit(self, number: int, changes: StepChanges) -> None:
        # The engine reads a step at most one step late, or never if it was interrupted.
        self._submitted.pop(number - 2, None)
        self._submitted[number] = self._submit(self._steps.receive(changes))

    def result(self, number: int) -> StepResult | None:
        sampled = self._submitted.pop(number)
        return sampled.result() if self._reports else None

    def control(self, command: Command[T]) -> T:
        return self._runner.control(command)

    def ping(self) -> None:
        pass

    def _portable(self, error: Exception) -> Exception:
        where = "".join(traceback.format_exception(error))
        try:
            error = pickle.loads(pickle.dumps(error))
        except Exception:
            error = (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error))
        error.add_note(f"On rank {self._rank}:\n{where}")
        return error
