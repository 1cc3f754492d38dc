"""Steps that are sent as changes, and put together again."""

import copy
import dataclasses
import pickle
import random
from array import array

import pytest

from compiled_llm.executor import step_changes
from compiled_llm.executor.step_changes import StepReceiver, StepSender
from model_executor.step import Adapter, Penalties, SamplingSpec, ScheduledSequence, Step


class Wire:
    def __init__(self):
        self.sender, self.receiver, self.sizes = StepSender(), StepReceiver(), []

    def deliver(self, changes):
        message = pickle.dumps(changes)
        self.sizes.append(len(message))
        return self.receiver.receive(pickle.loads(message))

    def carry(self, step):
        return self.sender.send(step, self.deliver)


def decoding(number, length):
    spec = SamplingSpec(0.8, penalties=Penalties(1.1, 0, 0, [7] * length, length))
    return ScheduledSequence(number, length, None, (array("i", range(length // 4)),) * 2, True, spec)


def advanced(item):
    item.sampling.penalties.token_ids.append(item.start % 9)
    tables = item.block_tables
    if item.start % 4 == 0:
        tables = tuple(table + array("i", [item.start % 99]) for table in tables)
    return dataclasses.replace(item, start=item.start + 1, block_tables=tables)


def test_any_steps_arrive_as_they_were_whatever_is_interrupted(monkeypatch):
    monkeypatch.setattr(step_changes, "_STEPS_REMEMBERED", 3)
    rng, wire, items = random.Random(0), Wire(), [decoding(number, 9) for number in range(8)]

    def interrupted(changes):
        if rng.random() < 0.5:
            wire.deliver(changes)
        raise KeyboardInterrupt

    for _ in range(500):
        rows = []
        for number in rng.sample(range(8), rng.randint(1, 4)):
            item = items[number] = advanced(items[number])
            change = rng.choice(["none", "none", "preempted", "banned", "chunk", "draft", "adapter"])
            if change == "preempted":
                items[number] = item = decoding(number, rng.randint(1, 20))
            elif change == "banned":
                spec = dataclasses.replace(item.sampling, banned_token_ids=[rng.randrange(9)])
                item = dataclasses.replace(item, sampling=spec)
            elif change == "chunk":
                item = ScheduledSequence(number, 0, [1, 2], item.block_tables, False)
            elif change == "adapter":
                item = dataclasses.replace(item, adapter=Adapter("path", "sum"), rope_shift=2)
            rows.append(item)
            if change == "draft":
                drafted = advanced(copy.deepcopy(item))
                penalties = dataclasses.replace(drafted.sampling.penalties, num_drafted=1)
                rows.append(dataclasses.replace(drafted, sampling=SamplingSpec(penalties=penalties)))
        step = Step(rows, samples_late=rng.random() < 0.5)
        if rng.random() < 0.05:
            with pytest.raises(KeyboardInterrupt):
                wire.sender.send(step, interrupted)
        else:
            assert wire.carry(step) == step


def test_a_decode_step_is_no_larger_for_long_sequences_and_keeps_what_has_not_changed():
    sizes = []
    for length in (401, 4001):
        wire, items = Wire(), [decoding(number, length + number) for number in range(4)]
        first = wire.carry(Step(items))
        second = wire.carry(Step(list(map(advanced, items))))
        pairs = list(zip(first.sequences, second.sequences, strict=True))
        assert [a.block_tables is b.block_tables for a, b in pairs] == [True, True, True, False]
        assert all(a.sampling is b.sampling for a, b in pairs)
        sizes.append(wire.sizes[-1])
    assert sizes[1] <= sizes[0] + 8


def test_sequences_that_have_ended_are_forgotten():
    wire = Wire()
    for number in range(1000):
        wire.carry(Step([decoding(number, 5)]))
    assert len(wire.sender._last) == len(wire.receiver._last) <= 2 * step_changes._STEPS_REMEMBERED
