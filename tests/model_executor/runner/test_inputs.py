"""The changes that a GPU is sent, applied here to host memory."""

import itertools
import random
from unittest import mock

import pytest
import torch

from compilation.graphs.dispatcher import Bucket
from kv.layout import StateLayout
from kv.specs import KeyValueFormat, Reach, StateSlots, StateSpec, TensorSpec
from model_executor.runner import device_inputs, inputs
from model_executor.runner.input_memory import InFlight
from model_executor.runner.signature import Signature
from model_executor.step import ScheduledSequence, Sequel
from tests.support.interrupts import ctrl_c_after

PAGED = KeyValueFormat(4, "float32", heads_first=False).spec
LAYOUT = StateLayout((PAGED(1, 2), PAGED(1, 2, reach=Reach(3)), StateSpec((TensorSpec((2,)),))))
SIGNATURE = Signature(LAYOUT, 4096)


@pytest.fixture
def staged(monkeypatch):
    """Buffers that are filled as a GPU's are, and the bytes of each upload."""
    sizes, upload = [], device_inputs.upload_into
    monkeypatch.setattr(device_inputs, "upload_into", lambda to, x: sizes.append(x.nbytes) or upload(to, x))
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "HostInputs", device_inputs.DeviceInputs)
        return inputs.InputBuffers(SIGNATURE, 64, 8, 8, torch.device("cpu")), sizes


def test_any_steps_leave_the_device_with_what_the_host_would_write(staged):
    (device, _), host = staged, inputs.InputBuffers(SIGNATURE, 64, 8, 8, torch.device("cpu"))
    rng, tables, ends = random.Random(0), dict.fromkeys(range(10), ([1], [2])), [0] * 10
    numbers = []
    for _ in range(1000):
        # Half of the steps go on with the same sequences, and some have one twice, as a draft does.
        numbers, sequences = rng.choice([numbers, rng.choices(range(10), k=rng.randint(0, 8))]), []
        chunks = rng.choice([[None], [None, [0], [3]], [None, [3], [4, 5, 6], [7] * 7]])
        for number in numbers:
            if rng.random() < 0.1:
                ends[number] = rng.randint(0, ends[number])
                tables[number] = tuple(table[: ends[number] // 4] for table in tables[number])
            start, token_ids = ends[number], rng.choice(chunks)
            ends[number] += len(token_ids or [0])
            while 4 * len(tables[number][0]) < ends[number] + rng.choice([0, 0, 0, 4]):
                tables[number] = tuple([*table, rng.randrange(999)] for table in tables[number])
            slots = StateSlots(rng.randrange(-2, 5), rng.randrange(5))
            sequences.append(ScheduledSequence(number, start, token_ids, tables[number], True, slots=slots))
        order = numbers if len(set(numbers)) == len(numbers) and rng.random() < 0.7 else [*range(10)][::-1]
        host.in_flight = device.in_flight = InFlight(torch.arange(len(order)) + rng.randrange(99), order)
        decodes = [Bucket("full_decode", 8)] * 4 if len(chunks) < 4 else []
        bucket = rng.choice([None, Bucket("full", 64), Bucket("piecewise", 64), *decodes])
        rope = rng.choice([None, rng.choices(range(99), k=sum(each.num_tokens for each in sequences))])
        filled = zip(
            SIGNATURE.inputs, *(each.fill(sequences, bucket, rope) for each in (device, host)), strict=True
        )
        for each, actual, expected in filled:
            if each.name in ("block_tables_0", "block_tables_1"):
                for row, sequence in enumerate(sequences):
                    blocks = sequence.block_tables[int(each.name[-1])]
                    assert (
                        actual[row, : len(blocks)].tolist() == expected[row, : len(blocks)].tolist() == blocks
                    )
            else:
                assert torch.equal(actual, expected), each.name


def test_a_step_uploads_once_and_no_more_for_long_sequences(staged):
    device, sizes = staged
    for blocks in (2, 1000):
        tables = [(list(range(n, n + blocks)),) * 2 for n in range(8)]
        for alive in (range(8), range(1, 8)):
            step = [ScheduledSequence(n, 1, [5], tables[n], True, slots=StateSlots(n, n)) for n in alive]
            device.fill(step, Bucket("full_decode", 8))
            tables = [tuple([*table, 7] for table in each) for each in tables]
    assert len(sizes) == 4 and sizes[1] == sizes[3] < sizes[2] / 100


@pytest.mark.parametrize("on_device", [False, True])
def test_ctrl_c_on_any_line_leaves_no_stale_table(staged, on_device):
    buffers = staged[0] if on_device else inputs.InputBuffers(SIGNATURE, 64, 8, 8, torch.device("cpu"))
    a, b, c = (ScheduledSequence(n, 1, [5], ([n], [n + 3]), True, slots=StateSlots(n, n)) for n in range(3))
    expected = [each.tolist() for each in buffers.fill([a, b], None)]
    for line in itertools.count(1):
        with ctrl_c_after(line, ("host_inputs", "device_inputs")) as caught:
            buffers.fill([c, a], None)
        assert [each.tolist() for each in buffers.fill([a, b], None)] == expected
        if not caught:
            break
    assert line > 30


@pytest.mark.parametrize("between", ["nothing", "a capture", "a wider bucket"])
def test_a_sequel_moves_on_only_from_its_own_step(monkeypatch, between):
    signature, bucket = Signature(StateLayout((PAGED(1, 2),)), 64), Bucket("full_decode", 2)
    host = inputs.InputBuffers(signature, 8, 4, 4, torch.device("cpu"))
    monkeypatch.setattr(inputs, "HostInputs", device_inputs.DeviceInputs)
    device = inputs.InputBuffers(signature, 8, 4, 4, torch.device("cpu"))
    host.in_flight = device.in_flight = InFlight(torch.tensor([9]), [0])
    first, second = (
        [ScheduledSequence(0, at, None, (table,), True)] for at, table in ((3, [5]), (4, [5, 7]))
    )
    device.fill(first, bucket)
    if between == "a capture":
        device.fill([], bucket)
    bucket = Bucket("full_decode", 4) if between == "a wider bucket" else bucket
    with mock.patch.object(device._memory, "write", wraps=device._memory.write) as write:
        actual = device.fill(second, bucket, sequel=Sequel(first, [0]))
    assert all(map(torch.equal, actual, host.fill(second, bucket))) and write.called == (between != "nothing")
