"""What an engine asks of whatever runs its model."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from compilation.report import CompileReport
from kv.specs import PoolSize
from model_executor.step import Adapter, Step, StepResult


class SubmittedStep(Protocol):
    def result(self) -> StepResult: ...


class Profiler(Protocol):
    @property
    def running(self) -> bool: ...

    def label(self, name: str) -> contextlib.AbstractContextManager[Any]: ...

    def start(self, folder: Path) -> None: ...

    def stop(self) -> Path: ...


class Runner(Protocol):
    @property
    def profiler(self) -> Profiler: ...

    @property
    def pools(self) -> list[PoolSize]: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def overlaps(self) -> bool:
        """Whether a step may be submitted before the result of the one before it is read."""

    def submit(self, step: Step) -> SubmittedStep: ...

    def compile_report(self) -> CompileReport: ...

    def update_weights(self, tensors: Mapping[str, Any]) -> list[str]:
        """Returns the weights that are still missing. A ValueError means that none was written."""

    def reload_weights(self, path: str | None) -> None: ...

    def sleep(self, level: int) -> None: ...

    def wake_up(self) -> list[str]:
        """Returns the weights that are missing."""

    def check_adapter(self, adapter: Adapter, keep: list[Adapter]) -> None: ...

    def close(self) -> None: ...
