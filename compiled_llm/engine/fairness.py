"""Shares an engine among calls, so that one with many prompts or outputs cannot starve the others.

Small calls are served whole, in order of arrival. A larger one gets a portion of the slots at a time, and
gives back all but a portion when others wait. Within a call, sequences keep their order.
"""

import heapq
import itertools
from dataclasses import dataclass, field

from compiled_llm.engine.sequence import Call, Sequence, Status

# A portion is a quarter of the running sequences, but at least one and at most this many.
_LARGEST_PORTION = 16


@dataclass(eq=False, slots=True)
class _Line:
    """The sequences of one call that have one priority."""

    call: Call | None
    priority: int
    turn: int
    # A heap. A sequence that finishes here is dropped when it reaches the top.
    waiting: list[Sequence] = field(default_factory=list)
    num_running: int = 0
    started_this_turn: int = 0

    def __lt__(self, other: "_Line") -> bool:
        return (self.priority, self.turn) < (other.priority, other.turn)

    def has_waiting(self) -> bool:
        while self.waiting and self.waiting[0].status is Status.FINISHED:
            heapq.heappop(self.waiting)
        return bool(self.waiting)


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[tuple[Call | None, int], _Line] = {}
        # Those with a running sequence, and a heap of the rest.
        self._busy: set[_Line] = set()
        self._idle: list[_Line] = []
        self._turns = itertools.count()
        self._num_running = 0
        # The turns of those that are taken out, whose lines may be gone when they come back.
        self._kept_turns: dict[Sequence, int] = {}

    def push(self, sequence: Sequence) -> None:
        turn = self._kept_turns.pop(sequence, None)
        if (key := (sequence.call, sequence.priority)) not in self._lines:
            self._lines[key] = _Line(*key, next(self._turns) if turn is None else turn)
            heapq.heappush(self._idle, self._lines[key])
        heapq.heappush(self._lines[key].waiting, sequence)

    def candidates(self) -> list[Sequence]:
        """The sequences that may start next, most deserving first."""
        while self._idle and not self._idle[0].has_waiting():
            line = heapq.heappop(self._idle)
            del self._lines[line.call, line.priority]
        lines = self._idle[:1] + [line for line in self._busy if line.waiting and line.has_waiting()]
        lines.sort(key=lambda line: (line.priority, line.num_running // self._portion, line.turn))
        return [line.waiting[0] for line in lines]

    def start(self, candidate: Sequence) -> None:
        line = self._line_of(candidate)
        heapq.heappop(line.waiting)
        if not line.num_running:
            self._busy.add(heapq.heappop(self._idle))
        line.num_running += 1
        self._num_running += 1
        line.started_this_turn += 1
        if line.waiting and line.started_this_turn >= self._portion:
            self._end_turn(line)

    def take_out(self, candidate: Sequence) -> None:
        """It gets its place back when it is pushed again."""
        line = self._line_of(candidate)
        self._kept_turns[heapq.heappop(line.waiting)] = line.turn

    def stop(self, sequence: Sequence) -> None:
        line = self._line_of(sequence)
        line.num_running -= 1
        self._num_running -= 1
        if not line.num_running:
            self._busy.remove(line)
            heapq.heappush(self._idle, line)

    def least_deserving(self, running: list[Sequence]) -> Sequence:
        """The least important, of the call with the most portions beyond its first, and the latest."""

        def rank(sequence: Sequence) -> tuple[int, int, int]:
            spare = (self._line_of(sequence).num_running - 1) // self._portion
            return sequence.priority, spare, sequence.sequence_id

        return max(running, key=rank)

    def give_way_to(self, candidate: Sequence, running: list[Sequence]) -> Sequence | None:
        """A sequence to preempt, of a call that would still hold more portions than the candidate's does."""
        own = self._line_of(candidate)
        most = (own.num_running // self._portion + 1) * self._portion
        others = [line for line in self._busy if line.num_running > most and line.priority >= own.priority]
        if not others:
            return None
        largest = max(others, key=lambda line: (line.num_running, line.turn))
        self._end_turn(largest)  # or it might take the slot back
        return max(each for each in running if self._line_of(each) is largest)

    @property
    def _portion(self) -> int:
        return min(self._num_running // 4, _LARGEST_PORTION) or 1

    def _line_of(self, sequence: Sequence) -> _Line:
        return self._lines[sequence.call, sequence.priority]

    def _end_turn(self, line: _Line) -> None:
        line.turn, line.started_this_turn = next(self._turns), 0
