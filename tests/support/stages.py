"""The stages of a pipeline in this one process, on one device. Rows pass from each to the next by a copy."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

from compiled_llm.api import startup
from model_executor.config import ShardConfig
from model_executor.platforms import CpuPlatform, CudaPlatform
from model_executor.runner.stage import run_stage
from model_executor.runner.startup import build_runner


class LocalStages:
    failure, overlaps = None, False

    def __init__(self, config):
        partition = config.parallel_config.stage_layers
        shards = [ShardConfig(stage=stage, partition=partition) for stage in range(len(partition))]
        self.stages = [
            build_runner(dataclasses.replace(config.runner_config(), shard=each)) for each in shards
        ]
        self.pools = [min(sizes) for sizes in zip(*(stage.pools for stage in self.stages), strict=True)]
        self.vocab_size, self.label = self.stages[0].vocab_size, self.stages[0].label

    def send(self, rows):
        self.rows = rows.clone()

    def receive(self, buffer, num_rows):
        buffer[:num_rows] = self.rows

    def submit(self, step):
        *_, last = (run_stage(stage, step, self) for stage in self.stages)
        result = last.result()
        return SimpleNamespace(result=lambda: result)

    def control(self, command):
        return command.merge([stage.control(command) for stage in self.stages])

    def close(self):
        for stage in self.stages:
            stage.close()


@contextlib.contextmanager
def in_this_process():
    """An engine that starts in here has `LocalStages` for its runner."""
    with (
        mock.patch.object(startup, "start_runner", LocalStages),
        mock.patch.object(CpuPlatform, "device_count", return_value=8),
        mock.patch.object(CudaPlatform, "device_count", return_value=8),
    ):
        yield
