"""What an engine asks of whatever runs its model: steps, and commands between them.

A command is declared once. Ranks, a draft model's runner and replicas pass it on without knowing it.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from compilation.report import CompileReport
from kv.specs import PoolSize
from model_executor.step import Adapter, SamplingSpec, Step, StepResult

T = TypeVar("T")
# The class of this name imports torch, which the engine's side must not.
ModelRunner = Any


class SubmittedStep(Protocol):
    def result(self) -> StepResult: ...


class LateStep:
    """A submitted step whose sampling has been held back."""

    def __init__(self, step: Step, sample: Callable[[Step], SubmittedStep]) -> None:
        self._step, self._sample = step, sample

    def sample(self, specs: Mapping[int, SamplingSpec]) -> None:
        sequences = list(self._step.sequences)
        for index, spec in specs.items():
            sequences[index] = dataclasses.replace(sequences[index], sampling=spec)
        self._sampled = self._sample(Step(sequences))

    def result(self) -> StepResult:
        return self._sampled.result()


class Runner(Protocol):
    pools: list[PoolSize]
    # Whether a step may be submitted before the result of the one before it is read.
    overlaps: bool

    @property
    def vocab_size(self) -> int: ...

    @property
    def failure(self) -> str | None:
        """Why no step can run any more. A rank may die while no step is there to notice."""

    def label(self, name: str) -> AbstractContextManager[Any]:
        """Names a part of a step in a profile."""

    def submit(self, step: Step) -> SubmittedStep: ...

    def control(self, command: "Command[T]") -> T: ...

    def close(self) -> None: ...


class Command(Generic[T]):
    """Something to do to a runner, with an answer of type T. A ValueError means that it changed nothing."""

    # Such a command waits for the device, and if only some ranks refuse it, they cannot go on together.
    changes_runner: ClassVar[bool] = True
    # Whether it spoils the cache, so that every request is aborted and every prefix forgotten.
    ends_requests: ClassVar[bool] = False

    def run(self, runner: ModelRunner) -> T:
        raise NotImplementedError

    def merge(self, answers: list[T]) -> T:
        """One answer from those of several ranks or replicas."""
        return answers[0]

    def for_draft(self) -> "Command[Any] | None":
        """What a draft model's runner does, after the target's."""
        return None

    def precondition(self) -> "Command[Any] | None":
        """What every rank must accept before any of them runs this."""
        return None

    def portable(self) -> Self:
        """As it is sent to another process."""
        return self


class _RestoresWeights(Command[list[str]]):
    """Answers with the names of the weights that a sleep dropped and that are still missing."""

    def merge(self, answers: list[list[str]]) -> list[str]:
        """One machine may fail to read weights that the others have."""
        return list(dict.fromkeys(itertools.chain(*answers)))


@dataclass(frozen=True)
class SampleLate(Command[None]):
    """Queues the sampling of the last step, with new specs for the sequences at these indices."""

    specs: Mapping[int, SamplingSpec]
    changes_runner = False

    def run(self, runner: ModelRunner) -> None:
        late, runner.late_step = runner.late_step, None
        late.sample(self.specs)


@dataclass(frozen=True)
class Sleep(Command[None]):
    level: int
    ends_requests = True

    def run(self, runner: ModelRunner) -> None:
        if self.level == 2:
            runner.weights.drop()
            if runner.adapters is not None:
                runner.adapters.clear()
        runner.release(keep_weights=self.level == 1, keep_graphs=not runner.memory.moves)

    def for_draft(self) -> "Sleep":
        """New weights come for the target alone, so the draft keeps its own."""
        return Sleep(1)


@dataclass(frozen=True)
class WakeUp(_RestoresWeights):
    """An engine holds this back until the last of its tags has been named."""

    tags: frozenset[str]

    def run(self, runner: ModelRunner) -> list[str]:
        runner.memory.restore_weights()
        runner.weights.restore()
        runner.memory.restore_caches()
        runner.graphs.capture()
        return runner.weights.missing()

    def for_draft(self) -> Self:
        return self


@dataclass(frozen=True)
class UpdateWeights(_RestoresWeights):
    """Works while asleep too. Each rank is given the whole tensors, and keeps its part."""

    tensors: Mapping[str, Any]
    ends_requests = True

    def run(self, runner: ModelRunner) -> list[str]:
        runner.weights.check(self.tensors)
        runner.memory.restore_weights()
        runner.weights.write(self.tensors)
        return runner.weights.missing()

    def portable(self) -> "UpdateWeights":
        return UpdateWeights({name: _on_host(name, tensor) for name, tensor in self.tensors.items()})


@dataclass(frozen=True)
class ReloadWeights(Command[None]):
    path: str | None
    ends_requests = True

    def run(self, runner: ModelRunner) -> None:
        source = runner.weights.open(self.path)
        runner.memory.restore_weights()
        try:
            runner.weights.load(source, self.path)
        except ValueError as error:  # which would tell the engine that nothing was written
            raise RuntimeError(f"the checkpoint changed while it was loaded: {error}") from error


@dataclass(frozen=True)
class CheckAdapter(Command[bool]):
    """Must come before any step that names the adapter. Earlier ones are forgotten, but for `keep`.

    Answers whether it has weights for the vision tower, which takes no adapters.
    """

    adapter: Adapter
    keep: list[Adapter]
    changes_runner = False

    def run(self, runner: ModelRunner) -> bool:
        return runner.adapters.check(self.adapter, self.keep)


@dataclass(frozen=True)
class GetCompileReport(Command[CompileReport]):
    changes_runner = False

    def run(self, runner: ModelRunner) -> CompileReport:
        return copy.deepcopy(runner.graphs.report)

    def merge(self, answers: list[CompileReport]) -> CompileReport:
        """The first, but what any of them compiled counts: one builds the code, and the others load it."""
        return dataclasses.replace(
            answers[0],
            cache_hit=all(report.cache_hit for report in answers),
            cache_miss_reason=next(filter(None, (report.cache_miss_reason for report in answers)), None),
            cache_stored=all(report.cache_stored for report in answers),
            weights_cache_hit=all(report.weights_cache_hit for report in answers),
            compilations=sum(report.compilations for report in answers),
        )


@dataclass(frozen=True)
class SetStartupSeconds(Command[None]):
    """A runner has timed only its own phases."""

    seconds: Mapping[str, float]
    changes_runner = False

    def run(self, runner: ModelRunner) -> None:
        runner.graphs.report.startup_seconds = dict(self.seconds)


@dataclass(frozen=True)
class GetWeightBytes(Command[list[int]]):
    """Of each rank."""

    changes_runner = False

    def run(self, runner: ModelRunner) -> list[int]:
        return [sum(parameter.nbytes for parameter in runner.model.parameters())]

    def merge(self, answers: list[list[int]]) -> list[int]:
        return list(itertools.chain(*answers))


@dataclass(frozen=True)
class StartProfile(Command[None]):
    """Each rank writes a trace of its own."""

    folder: Path

    def run(self, runner: ModelRunner) -> None:
        runner.profiler.start(self.folder)

    def precondition(self) -> "_CheckProfile":
        """A folder that only one machine cannot write to must start no rank's recording."""
        return _CheckProfile(self.folder)


@dataclass(frozen=True)
class _CheckProfile(Command[None]):
    folder: Path
    changes_runner = False

    def run(self, runner: ModelRunner) -> None:
        runner.profiler.check(self.folder)


@dataclass(frozen=True)
class StopProfile(Command[Path]):
    def run(self, runner: ModelRunner) -> Path:
        return runner.profiler.stop()


@dataclass(frozen=True)
class FinishProfiling(Command[bool]):
    """Stops a recording if there is one. Answers whether any trace has been written."""

    def run(self, runner: ModelRunner) -> bool:
        if runner.profiler.running:
            runner.profiler.stop()
        return runner.profiler.has_written


def _on_host(name: str, value: Any) -> Any:
    dense = str(getattr(value, "layout", None)) == "torch.strided" and not value.is_meta
    if not dense or hasattr(value, "full_tensor"):
        raise ValueError(f"{name} must be a whole dense torch.Tensor with data; got a {type(value).__name__}")
    tensor = value.detach().cpu()
    # A view would be pickled with all of its storage.
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
