"""The scheduler and block manager under any order of arrivals, aborts and steps, in each loop."""

import collections
import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from compiled_llm.engine.late_sampling import LateSampling
from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.overlapped import OverlappedScheduler
from compiled_llm.engine.pipeline import PipelineScheduler
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Call, Sequence, Status, TokenRules
from kv.block_manager import BlockManager
from kv.specs import EVERY_TOKEN, PoolSize, Reach
from tests.support.fake_runner import FakeRunner, greedy_continuation
from tests.support.spoiling import spoiling

VOCAB, BLOCK, STOP = 6, 2, 5
# Each gives pools in which the longest sequence fits, with so many blocks and slots to spare.
LAYOUTS = {
    "attention": lambda spare: [PoolSize(8 + spare, BLOCK)],
    "window": lambda spare: [PoolSize(3 + spare, BLOCK, (Reach(4),))],
    "mixed": lambda spare: [PoolSize(13 + 2 * spare, BLOCK, (Reach(3), EVERY_TOKEN, Reach(chunk=5)))],
    "recurrent": lambda spare: [PoolSize(1 + 2 * spare, None)],
    "hybrid": lambda spare: [
        PoolSize(8 + spare, BLOCK),
        PoolSize(3 + 2 * spare, BLOCK, (Reach(4),)),
        PoolSize(1 + 2 * spare, None),
    ],
}


class AnyText:
    """A grammar whose mask comes late after every so many tokens."""

    has_failed, mask = False, None

    def __init__(self, period):
        self.period, self.count, self.delay = period, 0, 0

    def advance(self, token_id):
        self.count += 1
        self.delay = 2 * (self.count % self.period == 0)

    def is_ready(self, at_least=0.0):
        self.delay -= 1
        return self.delay < 0


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self, layout, overlaps, stages, seen):
        super().__init__()
        self.layout, self.overlaps, self.stages, self.seen = layout, overlaps, stages, seen
        self.stack = contextlib.ExitStack()
        self.sequences = []
        self.scored = collections.defaultdict(list)
        self.calls = [Call() for _ in range(3)]
        self.in_flight = collections.deque()
        self.scheduler, self.late = None, LateSampling()

    @initialize(
        spare=st.integers(0, 4),
        seqs=st.integers(1, 5),
        budget=st.integers(1, 14),
        chunked=st.booleans(),
    )
    def start(self, spare, seqs, budget, chunked):
        self.max_num_seqs, self.budget = seqs, budget
        self.runner = FakeRunner(0, BLOCK, VOCAB, self.overlaps)
        self.runner.pools = LAYOUTS[self.layout](spare)
        self.blocks = BlockManager(self.runner.pools)
        kind = Scheduler if self.stages == 1 else functools.partial(PipelineScheduler, self.stages)
        self.scheduler = (OverlappedScheduler if self.overlaps else kind)(
            self.blocks, Stats(), seqs, budget, chunked
        )
        number_of = self.blocks.pools.index
        self.stack.enter_context(
            spoiling(lambda pool, block_id: self.runner.spoil(number_of(pool), block_id))
        )

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        max_tokens=st.integers(1, 9),
        n=st.integers(1, 3),
        priority=st.integers(0, 2),
        call=st.integers(0, 2),
        salt=st.sampled_from([b"", b"", b"other", None]),
        stops=st.booleans(),
        late_every=st.sampled_from([None, None, 1, 2, 3]),
        num_prompt_logprobs=st.sampled_from([None, None, 1]),
    )
    def add(self, prompt, max_tokens, n, priority, call, salt, stops, late_every, num_prompt_logprobs):
        rules = TokenRules(max_tokens, stop_token_ids=frozenset([STOP] * stops))
        first, *others = (
            Sequence(len(self.sequences) + i, prompt[:], rules, priority, salt, call=self.calls[call])
            for i in range(n)
        )
        self.sequences += [first, *others]
        for sequence in (first, *others) if late_every and self.overlaps else ():
            sequence.grammar = AnyText(late_every)
            self.late.watch(sequence)
        first.followers, first.num_prompt_logprobs = others, num_prompt_logprobs
        self.scheduler.add(first)

    @rule(index=st.integers(0, 100))
    def abort(self, index):
        if self.stages > 1 or (self.overlaps and not self.in_flight):  # It has often run empty.
            self.step()
        if unfinished := self.unfinished():
            sequence = unfinished[index % len(unfinished)]
            submitted = [item.sequence_id for step, _ in self.in_flight for item in step.sequences]
            self.seen["abort in flight"] += sequence.sequence_id in submitted
            self.scheduler.finish(sequence, "abort")

    @rule(count=st.integers(1, 4))
    def steps(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        running = [sequence for sequence in self.sequences if sequence.status is Status.RUNNING]
        awaits_mask = any(each.grammar and each.grammar.delay > 0 for each in self.unfinished())
        step = self.scheduler.schedule()
        waiting = self.late.postpone(step)
        for victim in (sequence for sequence in running if sequence.status is Status.WAITING):
            self.seen["preemption"] += 1
            self.seen["preemption in flight"] += victim.num_in_flight
        self.check_step(step)
        self.in_flight += [(step, self.runner.submit(step))] if step.sequences else []
        assert self.in_flight or awaits_mask or not self.unfinished(), "nothing will ever run"
        if self.in_flight and (len(self.in_flight) == self.stages + self.overlaps or not step.sequences):
            due = self.in_flight.popleft()
            result = due[1].result()
            for sequence in self.scheduler.update(due[0], result):
                self.scored[sequence] += result.prompt_logprobs.get(sequence.sequence_id, [])
                self.seen["stop in flight"] += sequence.finish_reason == "stop" and sequence.num_in_flight
        if waiting:
            self.late.finish(step, waiting, self.runner, self.blocks)
            self.seen["late mask"] += any(item.sequence_id < 0 for item in step.sequences)

    def check_step(self, step):
        assert sum(item.num_tokens for item in step.sequences) <= self.budget
        assert len({item.sequence_id for item in step.sequences}) == len(step.sequences) <= self.max_num_seqs
        if step.sequel:
            self.seen["sequel"] += 1
            assert step.sequel.before is self.runner.steps[-1].sequences
            for row, (item, last) in enumerate(zip(step.sequences, step.sequel.before, strict=True)):
                moved_on = {"start": last.start + last.num_tokens, "token_ids": None, "prompt_logprobs": None}
                grown = {"block_tables": item.block_tables} if row in step.sequel.new_blocks else {}
                assert item == dataclasses.replace(last, **moved_on, **grown, slots=item.slots)
                assert item.block_tables is self.blocks.block_tables(item.sequence_id)
        self.seen["shared prefix"] += self.scheduler._num_sharing
        for item in step.sequences:
            holding = self.blocks._holdings[item.sequence_id]
            written = [
                (table.group.pool, block_id)
                for table in holding.tables
                for block_id in table.block_ids[item.start // BLOCK :]
            ]
            self.seen["window"] += any(table.num_released for table in holding.tables)
            if item.slots:
                self.seen["snapshot on the way"] += len(item.slots.snapshots)
                slots = [item.slots.write, *(slot for _, slot in item.slots.snapshots)]
                written += [(self.blocks.pools[-1], slot) for slot in slots]
            for pool, block_id in written:
                assert pool.ref_count(block_id) == 1, "a write to a shared block"
                assert block_id not in pool.prefix_cache, "a write to a cached block"

    def unfinished(self):
        return [sequence for sequence in self.sequences if sequence.status is not Status.FINISHED]

    @invariant()
    def references_match_the_tables(self):
        running = [sequence for sequence in self.sequences if sequence.status is Status.RUNNING]
        held = collections.Counter()
        for holding in (self.blocks._holdings[each.sequence_id] for each in running):
            held.update((table.group.pool, block_id) for table in holding.tables for block_id in table.held)
            held.update((self.blocks.pools[-1], slot) for slot in getattr(holding.recurrence, "held", ()))
        for pool in self.blocks.pools:
            held.update((pool, slot) for slot in getattr(pool, "pinned", ()))
            assert all(pool.ref_count(block) == held[pool, block] for block in range(pool.size.num_blocks))
        assert self.scheduler.num_waiting == len(self.unfinished()) - len(running)

    def teardown(self):
        if self.scheduler is None:
            return
        with self.stack:
            for _ in range(5000):
                if self.unfinished():
                    self.step()
        assert not self.unfinished() and not self.blocks._coming
        for pool in self.blocks.pools:
            every = range(pool.size.num_blocks)
            free = [pool.allocate() for _ in range(pool.num_free)]
            assert sorted([*free, *getattr(pool, "pinned", ())]) == list(every)
        for sequence in self.sequences:
            self.seen["hit"] += sequence.num_cached_tokens > 0
            prompt, rules = sequence.token_ids[: sequence.num_prompt_tokens], sequence.rules
            expected = prompt + greedy_continuation(prompt, rules.max_tokens, VOCAB, rules.stop_token_ids)
            if sequence.finish_reason == "abort":
                assert sequence.token_ids == expected[: len(sequence.token_ids)]
                continue
            assert sequence.token_ids == expected
            if sequence.num_prompt_logprobs is not None:
                assert [entry.token_id for entry in self.scored[sequence]] == prompt[1:]


@pytest.mark.parametrize(
    ("overlaps", "stages"), [(False, 1), (True, 1), (False, 3)], ids=["in_turn", "overlapped", "pipelined"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@mock.patch("compiled_llm.engine.scheduler.TOKENS_WORTH_WAITING", BLOCK)
@mock.patch("kv.block_manager._SNAPSHOT_UNIT", BLOCK)
def test_every_request_ends_with_the_right_tokens_and_no_block_is_lost(layout, overlaps, stages):
    seen = collections.Counter()
    run_state_machine_as_test(
        seed(0)(lambda: SchedulerMachine(layout, overlaps, stages, seen)),
        settings=settings(max_examples=100, stateful_step_count=30, deadline=None, database=None),
    )
    expected = {"preemption", "hit", "shared prefix"}
    expected |= (
        {"abort in flight", "preemption in flight", "stop in flight", "late mask", "sequel"}
        if overlaps
        else set()
    )
    expected |= {"abort in flight", "preemption in flight"} if stages > 1 else set()
    expected |= {"window"} if layout in ("window", "mixed", "hybrid") else set()
    expected |= {"snapshot on the way"} if layout in ("recurrent", "hybrid") else set()
    if layout == "recurrent":  # A slot never grows, so only fairness preempts.
        expected -= {"preemption", "preemption in flight"}
    assert set(+seen) >= expected
