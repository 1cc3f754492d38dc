"""Drafts the likeliest tokens of a smaller model, which has a paged cache of its own."""

import dataclasses
import math
import time
from dataclasses import dataclass, field

from compiled_llm.engine.sequence import Sequence
from compiled_llm.speculation.acceptance import Acceptance
from compiled_llm.speculation.costs import StepCosts
from compiled_llm.speculation.draft_vocabulary import fit_to_vocabulary
from compiled_llm.speculation.plan import Draft, Plan
from kv.block_manager import BlockManager
from model_executor.control import Runner
from model_executor.step import ScheduledSequence, Step

# A guess's kind is the fifth that the draft model's own probability falls in. One that is yet to be made
# is of the kind _ANY.
_ANY = 5
_PRIOR_CHANCES = (0.3, 0.45, 0.65, 0.8, 0.95, 0.7)
# The share of a sequence's remaining steps that drafts may be hoped to save.
_HOPED_SAVING = 0.3


@dataclass(slots=True)
class _Progress:
    acceptance: Acceptance
    # Tokens in the draft model's cache; None while the sequence has no blocks there.
    num_computed: int | None = None
    # The token and kind of each of the last guesses, and the position of the first.
    guesses: list[tuple[int, int]] = field(default_factory=list)
    first_guessed: int = 0


class ModelDrafter:
    """The draft model runs only to draft. What it has missed goes into the step of its first guess."""

    def __init__(
        self,
        runner: Runner,
        costs: StepCosts,
        max_model_len: int,
        max_step_tokens: int,
        target_vocab_size: int,
    ) -> None:
        self._runner, self._costs, self._target_vocab_size = runner, costs, target_vocab_size
        self._max_model_len, self._max_step_tokens = max_model_len, max_step_tokens
        self._acceptance = Acceptance(_PRIOR_CHANCES)
        self._blocks = BlockManager(runner.pools)
        self._progress: dict[Sequence, _Progress] = {}

    def propose(self, drafts: list[Draft], plan: Plan) -> None:
        drafts = [draft for draft in drafts if self._catching_up_pays(draft.sequence)]
        while drafts:
            cost = self._costs.draft_share * self._costs.of(len(drafts)) / len(drafts)
            worthwhile = [draft for draft in drafts if self._guess_pays(draft, plan, cost)]
            if len(worthwhile) < len(drafts):  # The rest now share the step's cost among fewer.
                drafts = worthwhile
                continue
            plan.spend(cost * len(drafts))
            drafts = self._guess(drafts[: plan.room], plan)

    def forget(self, sequence: Sequence) -> None:
        progress = self._progress.pop(sequence, None)
        if progress is not None and progress.num_computed is not None:
            self._blocks.free(sequence.sequence_id)

    def reset(self) -> None:
        self._blocks = BlockManager(self._runner.pools)
        self._progress.clear()

    def _catching_up_pays(self, sequence: Sequence) -> bool:
        if sequence not in self._progress:
            self._progress[sequence] = _Progress(Acceptance(self._acceptance))
        progress = self._progress[sequence]
        self._settle(sequence, progress)
        missed = len(sequence.token_ids) - (progress.num_computed or 0)
        cost = self._costs.draft_share * self._costs.of(missed)
        return cost < _HOPED_SAVING * sequence.num_tokens_left

    def _settle(self, sequence: Sequence, progress: _Progress) -> None:
        """Holds the last guesses against what came, and takes the wrong ones out of the cache."""
        if progress.num_computed is None:
            return
        for position, (token_id, kind) in enumerate(progress.guesses, progress.first_guessed):
            hit = sequence.token_ids[position] == token_id
            progress.acceptance.record(kind, hit)
            progress.acceptance.record(_ANY, hit)
            if not hit:
                progress.num_computed = min(progress.num_computed, position)
                self._blocks.shrink(sequence.sequence_id, progress.num_computed)
                break
        progress.guesses.clear()
        self._blocks.confirm(sequence.sequence_id, sequence.token_ids, progress.num_computed)

    def _guess_pays(self, draft: Draft, plan: Plan, cost: float) -> bool:
        if not plan.can_grow(draft) or len(draft.sequence.token_ids) + len(draft.rows) > self._max_model_len:
            return False
        acceptance = self._progress[draft.sequence].acceptance
        pays = plan.pays(draft.chance * acceptance.chance(_ANY), cost)
        if not pays and not draft.rows:
            acceptance.fade(_ANY)
        return pays

    def _guess(self, drafts: list[Draft], plan: Plan) -> list[Draft]:
        """Runs one step of the draft model. Returns the drafts that grew."""
        items, budget = {}, self._max_step_tokens
        for draft in drafts:
            if budget and (item := self._schedule(draft, budget)):
                items[draft] = item
                budget -= item.num_tokens
        if not items:
            return []
        start = time.perf_counter()
        with self._runner.label("draft"):
            result = self._runner.submit(Step(list(items.values()))).result()
        self._costs.observe_draft(self._max_step_tokens - budget, time.perf_counter() - start)

        grown = []
        for draft, item in items.items():
            if not item.samples:
                continue
            progress, (guess,) = self._progress[draft.sequence], result.logprobs[item.sequence_id]
            # Logits that overflowed give NaN.
            kind = min(int(math.exp(guess.logprob) * _ANY), _ANY - 1) if guess.logprob <= 0 else 0
            progress.first_guessed = len(draft.sequence.token_ids)
            progress.guesses.append((guess.token_id, kind))
            chance = progress.acceptance.chance(kind)
            if guess.token_id < self._target_vocab_size and plan.offer(draft, guess.token_id, chance):
                grown.append(draft)
        return grown

    def _schedule(self, draft: Draft, budget: int) -> ScheduledSequence | None:
        """The tokens that the draft model has not seen, or None if its pool has no room for them."""
        sequence, progress = draft.sequence, self._progress[draft.sequence]
        sequence_id, known = sequence.sequence_id, sequence.token_ids
        if progress.num_computed is None:
            found = self._blocks.admit(sequence_id, known, len(known) - 1, sequence.salt)
            if not isinstance(found, int):
                return None
            progress.num_computed = found
        start, length, is_guess = progress.num_computed, len(known) + len(draft.rows), bool(draft.rows)
        if not self._blocks.grow(sequence_id, start + 1, tentative=is_guess):
            return None
        end = progress.num_computed = self._blocks.grow_towards(sequence_id, min(length, start + budget))
        token_ids = (draft.rows[-1].token_ids or []) if is_guess else known[start:end]
        # Bias, bans, penalties and the grammar apply, so that it guesses what the target can choose.
        sampling = dataclasses.replace(draft.sampling, temperature=0.0, num_logprobs=0)
        if self._runner.vocab_size != self._target_vocab_size:
            token_ids, sampling = fit_to_vocabulary(token_ids, sampling, self._runner.vocab_size)
        tables = self._blocks.block_tables(sequence_id)
        slots = self._blocks.slots(sequence_id, start, end, tentative=is_guess)
        return ScheduledSequence(sequence_id, start, token_ids, tables, end == length, sampling, slots=slots)
