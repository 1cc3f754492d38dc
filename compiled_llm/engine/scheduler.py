"""Decides which tokens run in each step.

There are no phases: a sequence has tokens that are not in the cache yet, and each step takes as many of them
as its budget allows. `schedule` may run one step ahead of `update`.
"""

import bisect
import heapq
import logging
import time

from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.sequence import Sequence, Status
from compiled_llm.requests.outputs import LOGITS_NOT_FINITE, NO_TOKEN_LEFT, FinishReason
from kv.block_manager import BlockManager
from model_executor.step import NOT_FINITE, ScheduledSequence, Step, StepResult

logger = logging.getLogger(__name__)

# With nothing to run, a step waits so long for a grammar's mask rather than spin.
_MASK_WAIT_SECONDS = 0.005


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
        # A heap. A sequence that finishes here is dropped when it reaches the top.
        self._waiting: list[Sequence] = []
        # Most important first, so that a victim, taken from the end, is never already in the step.
        self._running: list[Sequence] = []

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
        heapq.heappush(self._waiting, sequence)

    def schedule(self) -> Step:
        step = Step([])
        budget = self._max_num_batched_tokens
        num_running = len(self._running)
        for sequence in self._running[:]:
            if budget == 0 or sequence.status is not Status.RUNNING:
                break
            if not (sequence.awaits_token or sequence.awaits_mask) and self._make_room(sequence):
                budget -= self._extend(step, sequence, budget)

        # After a preemption, the next in line is the victim or would only share its fate.
        if len(self._running) == num_running:
            while budget and (admitted := self._admit_next(budget)):
                budget -= self._extend(step, admitted, budget)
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
            if sequence.status is Status.RUNNING:
                self.blocks.confirm(item.sequence_id, sequence.token_ids, item.start + item.num_tokens)
            if item.samples:
                sequence.num_in_flight -= 1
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
        if sequence.status is Status.RUNNING:
            self._running.remove(sequence)
            self._free(sequence)
        sequence.status, sequence.grammar = Status.FINISHED, None
        self._unfinished.pop(sequence.sequence_id, None)
        self._release_followers(sequence)

    def _fail(self, sequence: Sequence, code: int) -> None:
        if code == NOT_FINITE:
            logger.warning("A request ends in an error, as %s.", LOGITS_NOT_FINITE)
            if sequence.status is Status.RUNNING:  # The fault may lie in any of its blocks.
                self.blocks.withdraw(sequence.sequence_id)
        self.finish(sequence, "error", LOGITS_NOT_FINITE if code == NOT_FINITE else NO_TOKEN_LEFT)

    def _free(self, sequence: Sequence) -> None:
        self.blocks.free(sequence.sequence_id)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts the least important sequences until this one fits. False if it had to go itself."""
        while not self.blocks.grow(sequence.sequence_id, sequence.length):
            victim = self._running.pop()
            self._free(victim)
            victim.status = Status.WAITING
            heapq.heappush(self._waiting, victim)
            self._stats.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit_next(self, budget: int) -> Sequence | None:
        while self._waiting and self._waiting[0].status is Status.FINISHED:
            heapq.heappop(self._waiting)
        if not self._waiting or len(self._running) == self._max_num_seqs:
            return None
        sequence = self._waiting[0]
        if sequence.awaits_mask:
            return None
        if sequence.adapter is not None:
            others = {other.adapter for other in self._running} - {None, sequence.adapter}
            if len(others) == self._max_adapters:
                return None
        # One that no step could hold whole is chunked in any case, or it would wait for ever.
        if not self._enable_chunked_prefill and budget < sequence.length <= self._max_num_batched_tokens:
            return None
        num_cached = self.blocks.admit(
            sequence.sequence_id, sequence.token_ids, sequence.max_cached_tokens, sequence.salt
        )
        if num_cached is None:
            return None
        bisect.insort(self._running, heapq.heappop(self._waiting))
        sequence.status = Status.RUNNING
        sequence.num_scheduled = num_cached
        if sequence.first_scheduled_time is None:
            sequence.first_scheduled_time = time.monotonic()
            sequence.num_cached_tokens = num_cached
            if sequence.salt is not None:
                self._stats.prefix_cache_queries += sequence.length
                self._stats.prefix_cache_hits += num_cached
        return sequence

    def _extend(self, step: Step, sequence: Sequence, budget: int) -> int:
        """Adds the sequence's next tokens to the step, and returns how many."""
        start = sequence.num_scheduled
        end = min(sequence.length, start + budget)
        item = ScheduledSequence(
            sequence.sequence_id,
            start,
            token_ids=None if sequence.num_in_flight else sequence.token_ids[start:end],
            block_tables=self.blocks.block_tables(sequence.sequence_id, end),
            samples=end == sequence.length,
            prompt_logprobs=sequence.take_prompt_logprobs(start, end),
            adapter=sequence.adapter,
        )
        if item.samples:
            item.sampling = sequence.next_sampling()
            sequence.num_in_flight += 1
        sequence.num_scheduled = end
        step.sequences.append(item)
        return end - start

    def _release_followers(self, sequence: Sequence) -> None:
        while sequence.followers:
            heapq.heappush(self._waiting, sequence.followers.pop())
