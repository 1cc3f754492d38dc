"""Keeps track of the tokens that the device has counted, for each sequence with penalties."""

import itertools
from collections.abc import Sequence

import numpy as np

from model_executor.sampling.transfer import int32_array
from model_executor.step import Penalties, ScheduledSequence


class Histories:
    """Each sequence has a slot of counts. One that has lost its slot is counted again."""

    def __init__(self, num_slots: int) -> None:
        self._slot_of: dict[int, int] = {}
        self._free_slots: list[int] = []
        # By slot.
        self._num_counted = np.zeros(num_slots, np.int32)
        # Of each row.
        self._token_ids: list[list[int]] = []
        self._ids: list[int] = []
        self._slots = self._num_prompt_tokens = self._num_drafted = int32_array([])
        self._has_drafts = False

    def follow(self, penalties: list[Penalties]) -> None:
        """Those of the rows that `describe` is given from now on."""
        self._token_ids = [each.token_ids for each in penalties]
        self._num_prompt_tokens = int32_array([each.num_prompt_tokens for each in penalties])
        drafted = [each.num_drafted for each in penalties]
        self._num_drafted, self._has_drafts = int32_array(drafted), any(drafted)

    def describe(
        self, rows: Sequence[ScheduledSequence], last_ids: list[int], start: int
    ) -> tuple[np.ndarray, list[int]]:
        """The rows' fields from SLOT on, and the tokens that the device lacks, to be listed from `start`.

        `last_ids` are the sequences of the last plan, whose tokens may be in flight.
        """
        ids = [each.sequence_id for each in rows]
        if ids != self._ids:
            self._slots, self._ids = self._take_slots(ids), ids
        slots, known = self._slots, int32_array(list(map(len, self._token_ids)))
        done, settled = self._num_counted[slots], known - self._num_drafted
        if self._has_drafts:  # A draft's rows follow their sequence's, which counts for them.
            np.copyto(done[1:], settled[:-1], where=slots[1:] == slots[:-1])
        self._num_counted[slots] = settled
        listed = []
        for token_ids, first in zip(self._token_ids, done.tolist(), strict=True):
            listed += token_ids[first:]

        is_in_flight = known <= int32_array([each.start for each in rows])
        if ids == last_ids and not self._has_drafts:
            in_flight = np.where(is_in_flight, np.arange(len(ids)), -1)
        else:
            in_flight, row_of = np.full(len(ids), -1), dict(zip(last_ids, itertools.count()))
            waiting = itertools.compress(ids, is_in_flight.tolist())
            in_flight[is_in_flight] = [row_of[each] for each in waiting]
        ends = (known - done).cumsum() + start
        # Where a row's list would begin if it had the whole history.
        origins = ends - known
        places = origins + done, origins + self._num_prompt_tokens, origins + settled, ends
        return np.array([slots, done == 0, in_flight, *places]).T, listed

    def _take_slots(self, ids: list[int]) -> np.ndarray:
        """When too few are free, sequences outside the plan lose theirs. It has no more rows than slots."""
        new = [each for each in dict.fromkeys(ids) if each not in self._slot_of]
        if len(new) > len(self._free_slots):
            self._slot_of = {each: self._slot_of[each] for each in ids if each in self._slot_of}
            self._free_slots = sorted(set(range(len(self._num_counted))).difference(self._slot_of.values()))
        for each in new:
            slot = self._slot_of[each] = self._free_slots.pop()
            self._num_counted[slot] = 0
        return int32_array([self._slot_of[each] for each in ids])
