"""Sends steps to the ranks as changes, so that a message does not grow with the sequences' lengths.

Both ends remember each sequence's last block tables and sampling. What has not changed is then the same
object on a rank as in the step before, which also spares the runner its work on it.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from model_executor.step import SamplingSpec, ScheduledSequence, Sequel, Step, count_kept

T = TypeVar("T")
_FIELDS = [field.name for field in dataclasses.fields(ScheduledSequence)]
_SENT_WHOLE = [name for name in _FIELDS if name not in ("block_tables", "sampling")]
# A sequence that has been in none of so many steps is forgotten. A pipeline leaves each out of a few.
_STEPS_REMEMBERED = 64


@dataclass(slots=True)
class _Last:
    tables: Sequence[Sequence[int]] = ()
    sampling: SamplingSpec | None = None
    # Of the penalties' tokens.
    num_sent: int = 0
    step_number: int = 0


class StepChanges(NamedTuple):
    # Each has one field of all rows, which pickles far faster than the rows do.
    columns: dict[str, list[Any]]
    samples_late: bool
    # None unless the step is a sequel of the last one that was sent.
    new_blocks: list[int] | None
    # The sequences that are still remembered, unless all are.
    kept: list[int] | None
    # The rest is by row. Of each table, how many blocks stay, and those that follow them.
    tables: dict[int, list[tuple[int, Sequence[int]]]]
    # With whether the last penalties are to be put back into it.
    sampling: dict[int, tuple[SamplingSpec, bool]]
    # What the last penalties' tokens have grown by.
    new_tokens: dict[int, list[int]]


class StepSender:
    def __init__(self) -> None:
        self._last: dict[int, _Last] = {}
        self._step_number = 0
        self._sequences: list[ScheduledSequence] = []

    def send(self, step: Step, deliver: Callable[[StepChanges], T]) -> T:
        # After an interrupt, the ranks may or may not have this step. So the next one assumes nothing.
        known, self._last = self._last, {}
        number = self._step_number = self._step_number + 1
        kept = None
        if not known or number % _STEPS_REMEMBERED == 0:
            kept = [key for key, last in known.items() if last.step_number >= number - _STEPS_REMEMBERED]
            known = {key: known[key] for key in kept}
        columns = {name: list(map(operator.attrgetter(name), step.sequences)) for name in _SENT_WHOLE}
        sequel = step.sequel if known and step.sequel and step.sequel.before is self._sequences else None
        changes = StepChanges(columns, step.samples_late, sequel and sequel.new_blocks, kept, {}, {}, {})
        for row, item in enumerate(step.sequences):
            last = known.get(item.sequence_id) or known.setdefault(item.sequence_id, _Last())
            last.step_number, spec, penalties = number, item.sampling, item.sampling.penalties
            if item.block_tables is not last.tables:
                before = last.tables or [()] * len(item.block_tables)
                changes.tables[row] = list(map(_table_change, item.block_tables, before))
                last.tables = item.block_tables
            if penalties and last.sampling and penalties is last.sampling.penalties:
                changes.new_tokens[row] = penalties.token_ids[last.num_sent :]
                if spec is not last.sampling:
                    changes.sampling[row] = dataclasses.replace(spec, penalties=None), True
            elif spec is not last.sampling:
                changes.sampling[row] = spec, False
            if _is_lasting(spec):
                last.sampling, last.num_sent = spec, len(penalties.token_ids) if penalties else 0
        answer = deliver(changes)
        self._sequences, self._last = step.sequences, known
        return answer


class StepReceiver:
    def __init__(self) -> None:
        self._last: dict[int, _Last] = {}
        self._sequences: list[ScheduledSequence] = []

    def receive(self, changes: StepChanges) -> Step:
        if changes.kept is not None:
            self._last = {key: self._last[key] for key in changes.kept}
        known, tables, specs = self._last, [], []
        for row, sequence_id in enumerate(changes.columns["sequence_id"]):
            last = known.get(sequence_id) or known.setdefault(sequence_id, _Last())
            if row in changes.tables:
                before = last.tables or [()] * len(changes.tables[row])
                last.tables = tuple(map(_changed_table, before, changes.tables[row]))
            spec = last.sampling
            if row in changes.new_tokens:
                assert spec and spec.penalties
                spec.penalties.token_ids.extend(changes.new_tokens[row])
            if row in changes.sampling:
                new, keeps_penalties = changes.sampling[row]
                spec = dataclasses.replace(new, penalties=spec.penalties) if spec and keeps_penalties else new
                if _is_lasting(spec):
                    last.sampling = spec
            tables.append(last.tables)
            specs.append(spec)
        columns = {**changes.columns, "block_tables": tables, "sampling": specs}
        sequel = None if changes.new_blocks is None else Sequel(self._sequences, changes.new_blocks)
        self._sequences = list(map(ScheduledSequence, *(columns[name] for name in _FIELDS)))
        return Step(self._sequences, changes.samples_late, sequel)


def _is_lasting(spec: SamplingSpec) -> bool:
    """That of a drafted row has a copy of the tokens, which no later step refers to."""
    return not (spec.penalties and spec.penalties.num_drafted)


def _table_change(blocks: Sequence[int], before: Sequence[int]) -> tuple[int, Sequence[int]]:
    kept = count_kept(blocks, before)
    return kept, blocks[kept:]


def _changed_table(before: Any, change: tuple[int, Sequence[int]]) -> Sequence[int]:
    kept, added = change
    return before + added if kept else added
