"""Divides the work among the steps that a pipeline has in flight, one for each stage.

A stage idles whenever neighbouring steps differ in cost. So each step takes an equal share of the sequences
that decode, and of each prompt. A sequence whose token is in flight waits for it, but the chunks of a prompt
follow one another at once: every stage runs the steps in order.
"""

from collections import deque
from typing import Any

from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Sequence
from model_executor.step import Step, StepResult

# A prompt is cut no finer than this share of a step.
_FINEST_CHUNK = 1 / 8


class PipelineScheduler(Scheduler):
    """`schedule` may run any number of steps ahead of `update`, which takes them in order."""

    def __init__(self, stages: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stages = stages
        # The ids of each step's sequences.
        self._steps_in_flight: deque[set[int]] = deque()
        self._decodes_left = 0

    def schedule(self) -> Step:
        self._decodes_left = -(-self.num_running // self._stages)
        step = super().schedule()
        if step.sequences:
            self._steps_in_flight.append({item.sequence_id for item in step.sequences})
        return step

    def update(self, step: Step, result: StepResult) -> list[Sequence]:
        self._steps_in_flight.popleft()
        return super().update(step, result)

    def _make_room(self, sequence: Sequence) -> bool:
        decodes = sequence.num_scheduled + 1 == sequence.length
        if sequence.num_in_flight or (decodes and not self._decodes_left) or not super()._make_room(sequence):
            return False
        self._decodes_left -= decodes
        return True

    def _next_in_line(self) -> Sequence | None:
        """One that was preempted comes back only after its last step, whose result is for its old blocks."""
        sequence = super()._next_in_line()
        is_in_flight = sequence and any(sequence.sequence_id in ids for ids in self._steps_in_flight)
        return None if is_in_flight else sequence

    def _extend(self, step: Step, sequence: Sequence, budget: int, spared: int = 0) -> int:
        if self._enable_chunked_prefill and sequence.length > sequence.num_scheduled + 1:
            share = -(-(sequence.length - sequence.num_cached_tokens) // self._stages)
            spared = max(spared, budget - max(share, int(_FINEST_CHUNK * self._max_num_batched_tokens)))
        return super()._extend(step, sequence, budget, spared)
