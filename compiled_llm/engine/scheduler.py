"""Decides which tokens run in each step.

There are no phases: a sequence has tokens that are not in the cache yet, and each step takes as many of them
as its budget allows. `schedule` may run one step ahead of `update`.
"""

import bisect
import logging
import math
import time

from compiled_llm.engine.fairness import FairQueue
from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.sequence import Sequence, Status
from compiled_llm.requests.outputs import LOGITS_NOT_FINITE, NO_TOKEN_LEFT, FinishReason
from kv.block_manager import BlockManager, ComingPrefix
from model_executor.step import NOT_FINITE, ScheduledSequence, Step, StepResult

logger = logging.getLogger(__name__)

# With nothing to run, a step waits so long for a grammar's mask rather than spin.
_MASK_WAIT_SECONDS = 0.005
# A sequence waits for another to compute their common prefix if that spares it so many tokens.
TOKENS_WORTH_WAITING = 32
# Looking up an enum's member takes as long as a call, and a step would do it thrice for each sequence.
_RUNNING = Status.RUNNING


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        stats: Stats,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        enable_chunked_prefill: bool,
        max_adapters: int = 1,
    ) -> None:
        self.blocks = blocks
        self._stats = stats
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._enable_chunked_prefill = enable_chunked_prefill
        self._max_adapters = max_adapters
        self._unfinished: dict[int, Sequence] = {}
        self._waiting = FairQueue()
        # Most important first.
        self._running: list[Sequence] = []
        # By the id of a running sequence: those out of the queue until it has computed so many tokens.
        self._sharing: dict[int, list[tuple[int, Sequence]]] = {}
        self._num_sharing = 0
        # The next in line, if the last step had no slot or no blocks for it and nothing has ended since.
        self._crowded_out: Sequence | None = None
        # True from the start of another adapter until a sequence ends.
        self._has_new_adapter = False

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._unfinished) - len(self._running)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence and its followers. Each must fit the pool on its own, at its greatest length."""
        for member in (sequence, *sequence.followers):
            self._unfinished[member.sequence_id] = member
        self._waiting.push(sequence)

    def schedule(self) -> Step:
        num_preemptions = self._stats.num_preemptions
        if self._crowded_out and (victim := self._waiting.give_way_to(self._crowded_out, self._running)):
            self._preempt(victim)
        self._crowded_out = None
        step = Step([])
        budget = self._max_num_batched_tokens - self._extend_running(step)
        # A victim must not come back while its last step is in flight, and others would share its fate.
        if self._stats.num_preemptions == num_preemptions:
            while admitted := self._admit_next(budget):
                budget -= self._extend(step, admitted, budget)
        # Last, since one that has just been admitted may want a snapshot of another's state.
        if self.blocks.has_slots:
            step.sequences = [item for item in step.sequences if self._give_slots(item)]
        if not step.sequences and self._running and (grammar := self._running[0].grammar):
            grammar.is_ready(at_least=_MASK_WAIT_SECONDS)
        return step

    def update(self, step: Step, result: StepResult) -> list[Sequence]:
        """Takes in a step's tokens. Returns those of its sequences that had not finished in the meantime."""
        updated = []
        for item, token_ids in zip(step.sequences, result.token_ids, strict=True):
            sequence = self._unfinished.get(item.sequence_id)
            if sequence is None:
                continue
            updated.append(sequence)
            if token_ids and token_ids[0] < 0:
                self._fail(sequence, token_ids[0])
                continue
            # One that was preempted while the step ran keeps its token, but the blocks are no longer its own.
            if sequence.status is _RUNNING:
                num_written = item.start + item.num_tokens
                self.blocks.confirm(item.sequence_id, sequence.token_ids, num_written)
                if self._sharing:
                    self.resume(item.sequence_id, num_written)
            if item.samples:
                sequence.num_in_flight -= 1
                if sequence.followers:
                    self._release_followers(sequence)
            for token_id in token_ids:
                sequence.append(token_id)
                if sequence.finish_reason is not None:
                    self.finish(sequence, sequence.finish_reason, sequence.stop_reason)
                    break
        return updated

    def finish(self, sequence: Sequence, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        """Ends a sequence in any state, or changes the reason of one that has ended.

        A step in flight may still write to the freed blocks. That is harmless: it writes to none that is
        hashed, and the device runs it before any step that reuses them.
        """
        sequence.finish_reason, sequence.stop_reason = reason, stop_reason
        if sequence.status is _RUNNING:
            self._free(sequence)
        else:
            self.blocks.abandon(sequence.sequence_id)
        self._crowded_out, self._has_new_adapter = None, False
        sequence.status, sequence.grammar = Status.FINISHED, None
        self._unfinished.pop(sequence.sequence_id, None)
        self._release_followers(sequence)

    def resume(self, leader_id: int, num_computed: float = math.inf) -> None:
        """Queues those that wait for so many tokens of a running sequence, or of a job of the tiers."""
        for length, sequence in self._sharing.pop(leader_id, ()):
            if length > num_computed:
                self._sharing.setdefault(leader_id, []).append((length, sequence))
            else:
                self._waiting.push(sequence)
                self._num_sharing -= 1

    def _fail(self, sequence: Sequence, code: int) -> None:
        if code == NOT_FINITE:
            logger.warning("A request ends in an error, as %s.", LOGITS_NOT_FINITE)
            if sequence.status is _RUNNING:  # The fault may lie in any of its blocks.
                self.blocks.withdraw(sequence.sequence_id)
        self.finish(sequence, "error", LOGITS_NOT_FINITE if code == NOT_FINITE else NO_TOKEN_LEFT)

    def _extend_running(self, step: Step) -> int:
        """Returns how many tokens that adds to the step."""
        ready = [each for each in self._running if not (each.awaits_token or each.awaits_mask)]
        ready = [sequence for sequence in ready if self._make_room(sequence)]
        budget = self._max_num_batched_tokens
        for behind, sequence in zip(reversed(range(len(ready))), ready, strict=True):
            if budget and sequence.status is _RUNNING:
                # A long prompt leaves a token for each sequence behind it.
                budget -= self._extend(step, sequence, budget, behind)
        return self._max_num_batched_tokens - budget

    def _make_room(self, sequence: Sequence) -> bool:
        """For its next token. False if it must sit this step out."""
        sequence_id, length = sequence.sequence_id, sequence.num_scheduled + 1
        if sequence.images:
            length = sequence.images.earliest_end(sequence.num_scheduled)
        while sequence.status is _RUNNING and not self.blocks.grow(sequence_id, length):
            if self.blocks.will_release(sequence_id, sequence.num_scheduled):
                return False
            self._preempt(self._waiting.least_deserving(self._running))
        return True

    def _free(self, sequence: Sequence) -> None:
        self.resume(sequence.sequence_id)
        self._running.remove(sequence)
        self._waiting.stop(sequence)
        self.blocks.free(sequence.sequence_id)

    def _preempt(self, sequence: Sequence) -> None:
        self._free(sequence)
        sequence.status = Status.WAITING
        self._waiting.push(sequence)
        self._stats.num_preemptions += 1

    def _next_in_line(self) -> Sequence | None:
        """One whose adapter has no room holds up the rest, until the sequences of another have ended."""
        for sequence in self._waiting.candidates() if self.num_waiting else ():
            if sequence.adapter is None:
                return sequence
            adapters = {other.adapter for other in self._running} - {None}
            if sequence.adapter in adapters:
                return sequence
            if len(adapters) < self._max_adapters:
                self._has_new_adapter = True
                return sequence
            # An adapter that has just got its turn may fill the batch first.
            if not self._has_new_adapter:
                break
        return None

    def _admit_next(self, budget: int) -> Sequence | None:
        while (sequence := self._next_in_line()) is not None and not sequence.awaits_mask:
            # One that waits for a prefix keeps its seat.
            if len(self._running) + self._num_sharing >= self._max_num_seqs:
                self._crowded_out = sequence
                break
            # One that no step could hold whole is chunked in any case, or it would wait for ever.
            whole = not self._enable_chunked_prefill and sequence.length <= self._max_num_batched_tokens
            if budget < (sequence.length if whole else 1):
                break
            prefix = sequence.token_ids, sequence.max_cached_tokens, sequence.salt
            contents = sequence.images.contents if sequence.images else ()
            found = self.blocks.admit(sequence.sequence_id, *prefix, TOKENS_WORTH_WAITING, contents)
            if found is None:
                self._crowded_out = sequence
                break
            if not isinstance(found, ComingPrefix):
                self._start(sequence, found)
                return sequence
            self._waiting.take_out(sequence)
            self._sharing.setdefault(found.sequence_id, []).append((found.length, sequence))
            self._num_sharing += 1
        return None

    def _start(self, sequence: Sequence, num_cached: int) -> None:
        self._waiting.start(sequence)
        bisect.insort(self._running, sequence)
        sequence.status = _RUNNING
        sequence.num_scheduled = num_cached
        if sequence.first_scheduled_time is None:
            sequence.first_scheduled_time = time.monotonic()
            sequence.num_cached_tokens = num_cached
            if sequence.salt is not None:
                self._stats.prefix_cache_queries += sequence.length
                self._stats.prefix_cache_hits += num_cached

    def _extend(self, step: Step, sequence: Sequence, budget: int, spared: int = 0) -> int:
        """Adds the sequence's next token to the step, and more up to the budget. Returns how many.

        It leaves `spared` tokens of the budget, unless an image that cannot be chunked needs them.
        """
        sequence_id, start, length = sequence.sequence_id, sequence.num_scheduled, sequence.length
        end, limit, images = start + 1, start + budget - spared, sequence.images
        if images and start < sequence.num_prompt_tokens:
            limit = max(limit, min(images.earliest_end(start), start + budget))
            # Whoever is being answered waits for all of the step's tiles.
            if any(each.num_output_tokens for each in self._running) and (
                (limit := images.paced(start, limit, step)) == start
            ):
                return 0
        if length > end and limit > end:
            end = self.blocks.grow_towards(sequence_id, min(length, limit))
        if images and (end := images.latest_end(start, end)) == start:
            return 0
        token_ids = None if sequence.num_in_flight else sequence.token_ids[start:end]
        tables = self.blocks.block_tables(sequence_id)
        item = ScheduledSequence(sequence_id, start, token_ids, tables, end == length)
        item.adapter = sequence.adapter
        if images:
            images.describe(item)
        if sequence.num_prompt_logprobs is not None:
            item.prompt_logprobs = sequence.take_prompt_logprobs(start, end)
        if item.samples:
            item.sampling = sequence.next_sampling()
            sequence.num_in_flight += 1
        elif sequence.rules.sampling.first_pooled:  # Pooling reads every chunk.
            item.sampling = sequence.rules.sampling
        sequence.num_scheduled = end
        step.sequences.append(item)
        return end - start

    def _give_slots(self, item: ScheduledSequence) -> bool:
        """A token whose mask comes late runs again, so it must keep the state before it or sit this out."""
        sequence, end = self._unfinished[item.sequence_id], item.start + item.num_tokens
        may_run_again = item.token_ids is None and sequence.grammar is not None
        if may_run_again and not self.blocks.grow(item.sequence_id, end, tentative=True):
            sequence.num_scheduled -= 1
            sequence.num_in_flight -= 1
            return False
        item.slots = self.blocks.slots(item.sequence_id, item.start, end, may_run_again)
        return True

    def _release_followers(self, sequence: Sequence) -> None:
        while sequence.followers:
            self._waiting.push(sequence.followers.pop())
