"""The scheduler for a runner that overlaps its steps, where a large batch can wait for the host.

Most of those steps only take the sequences of the step before one token further. Such a sequel is made from
that step, and says so, which spares the runner a look at each sequence too.
"""

from typing import Any

from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Sequence
from model_executor.step import ScheduledSequence, Sequel, Step


class OverlappedScheduler(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Those of the last step, if it had all that were running, in their order.
        self._last: tuple[list[Sequence], list[ScheduledSequence]] = [], []

    def schedule(self) -> Step:
        step = super().schedule()
        if step.sequel and len(step.sequences) > len(step.sequel.before):
            step.sequel = None
        has_all = step.sequel or _ids_of(step.sequences) == _ids_of(self._running)
        self._last = (self._running[:], step.sequences) if has_all else ([], [])
        return step

    def _extend_running(self, step: Step) -> int:
        running, before = self._last
        if not (running and running == self._running and all(map(Sequence.goes_on_unchanged, running))):
            return super()._extend_running(step)
        size = self.blocks.block_size
        new_blocks = [row for row, each in enumerate(running) if not each.num_scheduled % size]
        if not all(self.blocks.grow(running[row].sequence_id, running[row].length) for row in new_blocks):
            return super()._extend_running(step)

        step.sequences = [
            ScheduledSequence(
                last.sequence_id,
                each.num_scheduled,
                None,
                last.block_tables,
                True,
                last.sampling,
                None,
                last.adapter,
            )
            for each, last in zip(running, before, strict=True)
        ]
        for row in new_blocks:
            step.sequences[row].block_tables = self.blocks.block_tables(running[row].sequence_id)
        for each in running:
            each.num_scheduled += 1
            each.num_in_flight += 1
        step.sequel = Sequel(before, new_blocks)
        return len(running)


def _ids_of(sequences: list[Sequence] | list[ScheduledSequence]) -> list[int]:
    return [each.sequence_id for each in sequences]
