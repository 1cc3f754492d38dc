"""Lets sequences whose rules read their last token run in every overlapped step.

A grammar's mask cannot be known while that token is in flight. Such a step's forward pass is queued as usual,
and its sampling follows once the step before has been read.
"""

import dataclasses
import weakref

from compiled_llm.engine.sequence import Sequence, Status
from kv.block_manager import BlockManager
from model_executor.control import Runner, SampleLate
from model_executor.step import SamplingSpec, Step

# No sequence has it, so the scheduler ignores such a row's result.
_NOBODY = -1


class LateSampling:
    def __init__(self) -> None:
        self._watched: weakref.WeakValueDictionary[int, Sequence] = weakref.WeakValueDictionary()

    def watch(self, sequence: Sequence) -> None:
        if sequence.reads_last_token:
            self._watched[sequence.sequence_id], sequence.may_sample_late = sequence, True

    def postpone(self, step: Step) -> dict[int, Sequence]:
        """The sequences that the step's sampling has to wait for, by their index in it."""
        waiting = {}
        for index, item in enumerate(step.sequences if self._watched else ()):
            if item.token_ids is None and (sequence := self._watched.get(item.sequence_id)):
                waiting[index] = sequence
        step.samples_late = bool(waiting)
        return waiting

    def finish(self, step: Step, waiting: dict[int, Sequence], runner: Runner, blocks: BlockManager) -> None:
        specs: dict[int, SamplingSpec] = {}
        too_late = []
        for index, sequence in waiting.items():
            if sequence.status is Status.FINISHED:
                continue
            # As it was when the step was scheduled, but for the token that has come.
            sequence.num_in_flight -= 1
            if sequence.awaits_mask:
                sequence.num_scheduled -= 1
                blocks.shrink(sequence.sequence_id, sequence.num_scheduled)
                too_late.append(index)
            else:
                specs[index] = sequence.next_sampling()
                sequence.num_in_flight += 1
                blocks.settle(sequence.sequence_id, sequence.num_scheduled)
        runner.control(SampleLate(specs))
        for index in too_late:
            step.sequences[index] = dataclasses.replace(step.sequences[index], sequence_id=_NOBODY)
