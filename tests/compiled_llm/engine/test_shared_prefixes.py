"""What a scheduler under load computes of prompts that begin alike."""

import random

from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Call, Sequence, TokenRules
from kv.block_manager import BlockManager
from kv.specs import PoolSize
from model_executor.step import StepResult

BLOCKS = PoolSize(100_000, 16)


def run(prompts, pools, max_num_seqs, max_tokens=20):
    """Each prompt is a call of its own, as on a server. Returns the steps."""
    scheduler, steps = Scheduler(BlockManager(pools), Stats(), max_num_seqs, 512, True), []
    for number, prompt in enumerate(prompts):
        scheduler.add(Sequence(number, prompt, TokenRules(max_tokens + number % 7), call=Call()))
    while scheduler.num_running or scheduler.num_waiting:
        steps.append(step := scheduler.schedule())
        scheduler.update(step, StepResult([[item.sequence_id] * item.samples for item in step.sequences]))
    return steps


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def test_one_that_waits_for_a_prefix_keeps_its_place():
    prompts = [[*text(200, 0), last] for last in (1, 2)] + [text(20, seed) for seed in range(1, 40)]
    assert any(item.sequence_id == 1 for item in run(prompts, [BLOCKS], 8)[1].sequences)


def test_a_system_prompt_stays_cached_while_every_slot_is_wanted():
    prompts = [text(400, 0) + text(30, seed) for seed in range(1, 100)]
    steps = run(prompts, [BLOCKS, PoolSize(12, None)], 32)
    assert sum(item.start < 400 for step in steps for item in step.sequences) == 1


def test_prompts_that_each_extend_the_last_do_not_all_wait_at_every_link(monkeypatch):
    asked, admit = [], BlockManager.admit
    monkeypatch.setattr(BlockManager, "admit", lambda *arguments: asked.append(1) or admit(*arguments))
    run([text(40 * count, 0) for count in range(1, 129)], [BLOCKS], 128, max_tokens=1)
    assert len(asked) < 16 * 128
