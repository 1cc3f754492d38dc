"""Drafts what followed the sequence's last tokens when they occurred before."""

import bisect
import heapq

from compiled_llm.engine.sequence import Sequence
from compiled_llm.speculation.acceptance import Acceptance
from compiled_llm.speculation.plan import Draft, Plan

# The longer a match has run, the likelier it is to go on. A guess's kind is the first length that holds it.
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_PRIOR_CHANCES = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.95)
_LONGEST_MEASURED = _MATCH_LENGTHS[-1] + 1


class Lookup:
    """An index of one sequence's n-grams. Each token enters it once."""

    def __init__(self, sizes: range, acceptance: Acceptance) -> None:
        self._acceptance = acceptance
        # For each size, longest first: the position after the latest n-gram with each hash.
        self._ends: dict[int, dict[int, int]] = {size: {} for size in reversed(sizes)}
        self._num_indexed = 0
        self._num_seen = 0
        # The position of the guess at the next token, and how many tokens before it match the last ones.
        self._source: int | None = None
        self._matched = 0

    def advance(self, token_ids: list[int]) -> bool:
        """Takes in the new tokens, and returns whether there is a guess.

        They show whether the last guess was right, even if it was never drafted.
        """
        for token_id in token_ids[self._num_seen :]:
            if self._source is None:
                break
            hit = token_ids[self._source] == token_id
            self._acceptance.record(_kind(self._matched), hit)
            self._source, self._matched = self._source + 1 if hit else None, self._matched + 1
        self._num_seen = len(token_ids)
        # A long match is followed, and a short one may have been overtaken by a longer.
        if self._source is None or self._matched < next(iter(self._ends)):
            self._search(token_ids)
        return self._source is not None

    def guess(self, token_ids: list[int], index: int) -> int:
        """A match that runs into the sequence's end is a loop, and goes round again."""
        assert self._source is not None
        return token_ids[self._source + index % (len(token_ids) - self._source)]

    def chance(self, index: int) -> float:
        return self._acceptance.chance(_kind(self._matched + index))

    def _search(self, token_ids: list[int]) -> None:
        length = len(token_ids)
        for size, ends in self._ends.items():
            for end in range(max(self._num_indexed, size), length):
                ends[hash(tuple(token_ids[end - size : end]))] = end
        self._num_indexed = length
        for size, ends in self._ends.items():
            if (source := ends.get(hash(tuple(token_ids[-size:])))) is not None:
                matched, limit = size, min(source, _LONGEST_MEASURED)
                while matched < limit and token_ids[source - matched - 1] == token_ids[-matched - 1]:
                    matched += 1
                self._source, self._matched = source, matched
                return


def _kind(matched: int) -> int:
    return bisect.bisect_left(_MATCH_LENGTHS, matched)


class NgramDrafter:
    def __init__(self, fewest: int, most: int) -> None:
        self._sizes = range(fewest, most + 1)
        self._acceptance = Acceptance(_PRIOR_CHANCES)
        self._lookups: dict[Sequence, Lookup] = {}

    def propose(self, drafts: list[Draft], plan: Plan) -> None:
        """The likeliest token of all sequences goes first."""
        queue = []
        for order, draft in enumerate(drafts):
            sequence = draft.sequence
            if sequence not in self._lookups:
                self._lookups[sequence] = Lookup(self._sizes, Acceptance(self._acceptance))
            lookup = self._lookups[sequence]
            if lookup.advance(sequence.token_ids):
                queue.append((-lookup.chance(0), order, draft, lookup))
        heapq.heapify(queue)
        while queue:
            _, order, draft, lookup = heapq.heappop(queue)
            index = len(draft.rows)
            if plan.offer(draft, lookup.guess(draft.sequence.token_ids, index), lookup.chance(index)):
                heapq.heappush(queue, (-draft.chance * lookup.chance(index + 1), order, draft, lookup))

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def reset(self) -> None:
        self._lookups.clear()
