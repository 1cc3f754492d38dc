"""The changes that a GPU is sent, applied here to host memory."""

import random

import pytest
import torch

from compilation.graphs.dispatcher import Bucket
from kv.layout import StateLayout
from kv.specs import KeyValueFormat, Reach, StateSlots, StateSpec, TensorSpec
from model_executor.runner import input_memory, inputs
from model_executor.runner.input_memory import DeviceInputs, InFlight
from model_executor.runner.signature import Signature
from model_executor.step import ScheduledSequence

PAGED = KeyValueFormat(4, "float32", heads_first=False).spec
LAYOUT = StateLayout((PAGED(1, 2), PAGED(1, 2, reach=Reach(3)), StateSpec((TensorSpec((2,)),))))
SIGNATURE = Signature(LAYOUT, 4096)


@pytest.fixture
def staged(monkeypatch):
    """Buffers that are filled as a GPU's are, and the bytes of each upload."""
    sizes, upload = [], input_memory.upload
    monkeypatch.setattr(input_memory, "upload", lambda x, *rest: sizes.append(x.nbytes) or upload(x, *rest))
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "input_memory", DeviceInputs)
        return inputs.InputBuffers(SIGNATURE, 64, 8, 8, torch.device("cpu")), sizes


def test_any_steps_leave_the_device_with_what_the_host_would_write(staged):
    (device, _), host = staged, inputs.InputBuffers(SIGNATURE, 64, 8, 8, torch.device("cpu"))
    rng, tables = random.Random(0), dict.fromkeys(range(10), ([1], [2]))
    for _ in range(300):
        sequences = []
        for number in rng.choices(range(10), k=rng.randint(1, 8)):
            if rng.random() < 0.4:
                kept = rng.choice([0, 1, 99, 99])
                tables[number] = tuple([*table[:kept], rng.randrange(999)] for table in tables[number])
            token_ids = rng.choice([None, [3], [4, 5, 6]])
            slots = StateSlots(rng.randrange(-2, 5), rng.randrange(5))
            sequences.append(ScheduledSequence(number, 1, token_ids, tables[number], True, slots=slots))
        host.in_flight = device.in_flight = InFlight(torch.randint(99, (10,)), {n: 9 - n for n in range(10)})
        bucket = rng.choice([None, Bucket("full", 32)])
        filled = zip(
            SIGNATURE.inputs, device.fill(sequences, bucket), host.fill(sequences, bucket), strict=True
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
