"""What becomes of a step's hidden states."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from model_executor.config import RunnerConfig
from model_executor.control import SubmittedStep
from model_executor.models.base import CausalLM
from model_executor.runner.input_memory import InFlight
from model_executor.runner.inputs import InputBuffers
from model_executor.sampling.sampler import Sampler
from model_executor.step import Step, StepResult

# Gives what `Head.project` makes of some of the step's rows, in ascending order.
RowsOf = Callable[[Sequence[int]], Tensor]


class Head(Protocol):
    def project(self, hidden: Tensor) -> Tensor:
        """The work on each row that is read. A decode graph includes it, as all of its rows are."""

    def end_decode(self, hidden: Tensor) -> Tensor:
        """A decode graph's last part: `project`, and whatever `stage` asks for."""

    def stage(self, step: Step | None) -> None:
        """Comes before each forward pass, with the step if that is a decode graph and `run` will follow."""

    def feed(self, step: Step, inputs: InputBuffers) -> None:
        """Tells the inputs, before they are filled, what the step before has left on the device."""

    def run(self, step: Step, rows_of: RowsOf) -> SubmittedStep: ...


class SamplingHead:
    def __init__(self, model: CausalLM, config: RunnerConfig, sampler: Sampler) -> None:
        self._model, self._sampler, self._overlaps = model, sampler, config.async_scheduling
        self._in_flight: InFlight | None = None

    def project(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)

    def end_decode(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden)
        self._sampler.run_staged(logits)
        return logits

    def stage(self, step: Step | None) -> None:
        self._sampler.stage(step)

    def feed(self, step: Step, inputs: InputBuffers) -> None:
        inputs.in_flight = self._in_flight

    def run(self, step: Step, rows_of: RowsOf) -> SubmittedStep:
        sampled = self._sampler.run(step, rows_of)
        if self._overlaps:
            if step.sequel and self._in_flight:
                ids = self._in_flight.sequence_ids
            else:
                ids = [each.sequence_id for each in step.sequences if each.samples]
            self._in_flight = InFlight(sampled.token_ids, ids)
        return sampled


class Passed(NamedTuple):
    """Valid until the next step."""

    rows: Tensor

    def result(self) -> StepResult:
        raise NotImplementedError("only the last stage of a pipeline has a result")


class PassingHead:
    """Of a pipeline stage before the last. The next stage needs every row as it is."""

    def project(self, hidden: Tensor) -> Tensor:
        return hidden

    end_decode = project

    def stage(self, step: Step | None) -> None:
        """Nothing is sampled here."""

    def feed(self, step: Step, inputs: InputBuffers) -> None:
        inputs.rows_read = "all"

    def run(self, step: Step, rows_of: RowsOf) -> Passed:
        return Passed(rows_of(range(sum(sequence.num_tokens for sequence in step.sequences))))
