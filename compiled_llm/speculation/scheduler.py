"""Adds drafted tokens to each step, and keeps those that the model would have chosen itself.

A drafted token is a decode row at the next position of its sequence's blocks. Every layer writes all keys
before it attends, so the row sees those before it, and the step replays an ordinary decode graph.
Recurrent layers go on from the row before, and leave each row's state in a slot of its own.

A draft is certain of its tokens. Rejection sampling then accepts token d with the target's probability p(d),
and otherwise draws from p without d. That is the same as drawing from p and accepting if d comes, which is
what happens here. A seeded request therefore gets the same tokens with any draft, and with none.
"""

import time

from compiled_llm.config.engine import EngineConfig
from compiled_llm.engine.metrics import DraftStats, Stats
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Sequence, Status
from compiled_llm.speculation.costs import StepCosts
from compiled_llm.speculation.plan import Draft, Drafter, Plan
from kv.block_manager import BlockManager
from model_executor.step import Step, StepResult

# Where only likelier guesses would pay, the gain is less than padding costs, and is lost altogether if the
# batch then waits for a sequence that has none.
_CHANCE_WORTH_DRAFTING = 0.75


class SpeculativeScheduler(Scheduler):
    """Each `schedule` must be followed by its `update`, since a draft goes on from the last token."""

    def __init__(
        self, config: EngineConfig, drafter: Drafter, costs: StepCosts, blocks: BlockManager, stats: Stats
    ) -> None:
        limits = config.scheduler_config
        assert limits.max_num_seqs and limits.max_num_batched_tokens and config.speculative_config
        super().__init__(
            blocks,
            stats,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.enable_chunked_prefill,
            config.lora_config.max_loras,
        )
        self._config, self._drafter, self._costs = config.speculative_config, drafter, costs
        self._max_sampled_rows = config.runner_config().max_num_seqs
        self._draft_stats = stats.drafts = stats.drafts or DraftStats(self._config.max_tokens)
        self._drafts: dict[int, Draft] = {}
        self._scheduled_time = 0.0
        drafter.reset()

    def schedule(self) -> Step:
        step = super().schedule()
        self._drafts = self._draft(step)
        if self._drafts:
            items, step = step.sequences, Step([])
            for item in items:
                step.sequences.append(item)
                if draft := self._drafts.get(item.sequence_id):
                    step.sequences += draft.rows
        self._scheduled_time = time.perf_counter()
        return step

    def update(self, step: Step, result: StepResult) -> list[Sequence]:
        """The result's log-probabilities go on past a rejection. Those of the kept tokens come first."""
        if all(item.samples and item.num_tokens == 1 for item in step.sequences):
            self._costs.observe(len(step.sequences), time.perf_counter() - self._scheduled_time)
        if not self._drafts:
            return super().update(step, result)

        kept, kept_result = Step([]), StepResult([])
        rows = zip(step.sequences, result.token_ids, strict=True)
        for item, token_ids in rows:
            kept.sequences.append(item)
            kept_result.token_ids.append(token_ids)
            if draft := self._drafts.get(item.sequence_id):
                num_accepted = 0
                for row, sampled in [next(rows) for _ in draft.rows]:
                    if row.token_ids != kept_result.token_ids[-1]:
                        break
                    kept.sequences.append(row)
                    kept_result.token_ids.append(sampled)
                    num_accepted += 1
                self._accept(draft, num_accepted)
        # Rejected rows are left out, so their blocks are never offered to the prefix cache.
        return list(dict.fromkeys(super().update(kept, kept_result)))

    def _draft(self, step: Step) -> dict[int, Draft]:
        items, too_many = step.sequences, self._config.disable_by_batch_size
        if not items or (too_many is not None and self.num_running >= too_many):
            return {}
        rows = sum(item.num_tokens for item in items)
        room = min(self._max_num_batched_tokens - rows, self._max_sampled_rows - len(items))
        plan = Plan(self.blocks, self._costs, rows, room, self._config.max_tokens)
        if not plan.pays(_CHANCE_WORTH_DRAFTING):  # Under load, not even a lookup is spent.
            return {}
        sequences = (self._unfinished[item.sequence_id] for item in items)
        # Nothing delays a sequence's first token.
        drafts = [
            Draft(sequence, item)
            for sequence, item in zip(sequences, items, strict=True)
            if item.samples and sequence.num_output_tokens
        ]
        self._drafter.propose(drafts, plan)
        return {draft.sequence.sequence_id: draft for draft in drafts if draft.rows}

    def _accept(self, draft: Draft, num_accepted: int) -> None:
        sequence = draft.sequence
        self._draft_stats.observe(len(draft.rows), num_accepted)
        if sequence.status is Status.RUNNING:
            sequence.num_scheduled += num_accepted
            sequence.num_in_flight += num_accepted
            self.blocks.shrink(sequence.sequence_id, sequence.num_scheduled)

    def _free(self, sequence: Sequence) -> None:
        super()._free(sequence)
        self._drafter.forget(sequence)
