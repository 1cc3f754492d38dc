"""No call starves another, however many prompts or outputs it has."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Call, Sequence, TokenRules
from kv.block_manager import BlockManager
from kv.specs import PoolSize
from model_executor.step import Adapter, StepResult
from tests.support.fake_engines import greedy, is_idle, metric, reference, tokens_of

MANY = [[1, index] for index in range(12)]


@pytest.mark.parametrize(
    ("prompts", "n", "options"),
    [
        ([[1]], 12, {"max_num_seqs": 8}),
        (MANY, 1, {"max_num_seqs": 2}),
        ([[index] * 29 for index in range(5)], 1, {"num_gpu_blocks_override": 26}),
    ],
    ids=["outputs", "prompts", "blocks"],
)
def test_a_short_call_need_not_wait_for_any_sequence_of_a_large_one(make_llm, prompts, n, options):
    llm, short = make_llm(**options), [7] * 9
    params = greedy(20, n=n, temperature=1, top_k=1)
    large = llm.stream(prompts, params)
    deltas = list(itertools.islice(large, 4))
    before = len(llm.runner.steps)
    assert tokens_of(llm.generate(short, greedy(2))) == [reference(short, 2)]
    assert len(llm.runner.steps) - before <= 6
    outputs = {key: [] for key in itertools.product(range(len(prompts)), range(n))}
    for delta in [*deltas, *large]:
        outputs[delta.prompt_index, delta.outputs[0].index] += delta.outputs[0].token_ids
    assert outputs == {key: reference(prompts[key[0]], 20) for key in outputs}
    assert is_idle(llm)


def test_a_call_that_is_alone_takes_every_slot_in_its_own_order(make_llm):
    llm = make_llm(max_num_seqs=4)
    llm.generate(MANY, greedy(1))
    started = [[item.token_ids for item in step.sequences] for step in llm.runner.steps]
    assert started == [MANY[:4], MANY[4:8], MANY[8:]]
    assert metric(llm, "num_preemptions").value == 0


def test_a_thread_that_steps_in_a_loop_lets_one_that_waits_in(make_llm, monkeypatch):
    llm, waiting, go_on = make_llm(), threading.Event(), threading.Event()
    engine, real = llm.engine, llm.engine._lock

    class SlowToWake:
        """As on another core: the waiter gets the lock only once the first thread has stopped taking it."""

        def __enter__(self):
            if threading.current_thread() is not threading.main_thread() and not waiting.is_set():
                waiting.set()
                go_on.wait(0.1)
            real.acquire()

        def __exit__(self, *exception):
            real.release()

    stream = llm.stream([1], greedy(20))
    next(stream)
    monkeypatch.setattr(engine, "_lock", SlowToWake())
    request = engine.requests.create([2], greedy(1))
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.add, request, lambda output: None)
        assert waiting.wait(60)
        list(stream)
        go_on.set()
    assert request.metrics.finished_time is not None


class Rig:
    """A scheduler whose every token is 0."""

    def __init__(self, slots, budget=512):
        self.stats, self._ids, self._names = Stats(), itertools.count(), {}
        self.scheduler = Scheduler(BlockManager([PoolSize(4096, 4)]), self.stats, slots, budget, True)

    def add(self, name, count, max_tokens=50, prompt=1, **options):
        call = Call()
        for sequence_id in itertools.islice(self._ids, count):
            self._names[sequence_id] = name
            rules = TokenRules(max_tokens)
            self.scheduler.add(Sequence(sequence_id, [0] * prompt, rules, salt=None, call=call, **options))

    def run(self, count):
        """For each step, the name of each sequence's call."""
        steps = []
        for _ in range(count):
            step = self.scheduler.schedule()
            self.scheduler.update(step, StepResult([[0] * item.samples for item in step.sequences]))
            steps.append("".join(self._names[item.sequence_id] for item in step.sequences))
        return steps


def test_two_large_calls_settle_on_equal_shares():
    rig = Rig(slots=8, budget=8)
    rig.add("a", 20)
    rig.run(1)
    rig.add("b", 20)
    assert set(rig.run(30)[12:]) == {"aaaabbbb"}
    assert rig.stats.num_preemptions == 4


def test_small_calls_run_whole_and_in_order():
    rig = Rig(slots=64)
    rig.add("a", 48)
    for name in "bcdefgh":
        rig.add(name, 1)
    rig.run(1)
    for name in "ijkl":
        rig.add(name, 4)
    assert rig.run(1)[0].endswith("hiiiijjjjk")


def test_calls_take_turns_at_a_single_slot():
    rig = Rig(slots=1)
    rig.add("a", 4, max_tokens=1)
    rig.add("b", 2, max_tokens=1)
    assert rig.run(6) == list("ababaa")


def test_a_more_important_call_gives_nothing_up():
    rig = Rig(slots=4)
    rig.add("a", 8, max_tokens=5)
    rig.add("b", 1, priority=1)
    assert rig.run(11) == ["aaaa"] * 10 + ["b"]


def test_long_prompts_leave_each_step_a_token_for_a_later_call():
    rig = Rig(slots=8, budget=8)
    rig.add("a", 8, max_tokens=1, prompt=36)
    rig.add("b", 1)
    assert all("b" in step for step in rig.run(20)[5:])


def test_calls_whose_adapters_do_not_fit_together_take_turns_with_full_batches():
    rig = Rig(slots=4)
    for name in "ab":
        rig.add(name, 8, max_tokens=2, adapter=Adapter(name, name))
    assert rig.run(8) == ["aaaa", "aaaa", "bbbb", "bbbb"] * 2
