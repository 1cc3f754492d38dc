"""The drafts of one step, which grow for as long as that raises its expected tokens a second."""

from typing import Protocol

from compiled_llm.engine.sequence import Sequence
from compiled_llm.speculation.costs import StepCosts
from kv.block_manager import BlockManager
from kv.specs import FROM_ROW_BEFORE
from model_executor.step import ScheduledSequence

# Chances and costs are estimates, and a step is padded to its bucket, so a near tie is not worth a row.
_MARGIN = 1.06
_LEAST_CHANCE = 0.1


class Draft:
    """Each drafted token is a row of its own, sampled just as if the tokens before it had been."""

    def __init__(self, sequence: Sequence, item: ScheduledSequence) -> None:
        self.sequence = sequence
        self.rows: list[ScheduledSequence] = []
        # That all of its tokens are accepted.
        self.chance = 1.0
        # How the token after the draft is sampled.
        self.sampling = item.sampling
        self._imagined: Sequence | None = None

    def extend(self, token_id: int, blocks: BlockManager) -> bool:
        """False, and the draft is over, if the token cannot come, would end the sequence, or has no slot."""
        if not self.sampling.permits(token_id):
            return False
        imagined = self._imagined = self._imagined or self.sequence.fork()
        imagined.append(token_id)
        sequence_id, length = imagined.sequence_id, imagined.length
        if imagined.finish_reason is not None or imagined.awaits_mask:
            return False
        if not blocks.grow(sequence_id, length, tentative=True):
            return False
        self.sampling = imagined.next_sampling()
        row = ScheduledSequence(
            sequence_id, length - 1, [token_id], blocks.block_tables(sequence_id), True, self.sampling
        )
        slots = blocks.slots(sequence_id, length - 1, length, tentative=True)
        row.adapter, row.slots = imagined.adapter, slots and slots._replace(read=FROM_ROW_BEFORE)
        if imagined.images:
            imagined.images.describe(row)
        self.rows.append(row)
        return True


class Plan:
    def __init__(self, blocks: BlockManager, costs: StepCosts, rows: int, room: int, max_tokens: int) -> None:
        """The step has `rows` without drafts, and `room` for more. `max_tokens` limits each draft."""
        self._blocks, self._costs, self._max_tokens = blocks, costs, max_tokens
        self._rows, self.room = rows, room
        self._expected_tokens = float(rows)
        self._drafting_cost = 0.0

    def pays(self, chance: float, drafting_cost: float = 0.0) -> bool:
        """Whether to add a row that yields a token with this chance."""
        if self.room <= 0 or chance < _LEAST_CHANCE:
            return False
        now = self._costs.of(self._rows)
        added = self._costs.of(self._rows + 1) - now + drafting_cost
        return chance * (now + self._drafting_cost) > _MARGIN * self._expected_tokens * added

    def can_grow(self, draft: Draft) -> bool:
        """The model's own token follows the draft, and must be within the sequence's limit too."""
        return len(draft.rows) < min(self._max_tokens, draft.sequence.num_tokens_left - 1)

    def spend(self, drafting_cost: float) -> None:
        self._drafting_cost += drafting_cost

    def offer(self, draft: Draft, token_id: int, chance: float) -> bool:
        """`chance` supposes that the draft's earlier tokens are accepted. After a refusal, offer no more."""
        chance *= draft.chance
        if not (self.can_grow(draft) and self.pays(chance) and draft.extend(token_id, self._blocks)):
            return False
        draft.chance = chance
        self._rows += 1
        self.room -= 1
        self._expected_tokens += chance
        return True


class Drafter(Protocol):
    """Whatever it offers, the output stays the same."""

    def propose(self, drafts: list[Draft], plan: Plan) -> None: ...

    def forget(self, sequence: Sequence) -> None:
        """The sequence has stopped running."""

    def reset(self) -> None:
        """Forgets all sequences and cached prefixes, but not what it has learnt."""
