"""Inputs on which `conv` and `scan` must equal their references, on any backend and device."""

import itertools

import torch
import torch.nn.functional as F

from compilation.ops import recurrent
from tests.support.kernel_cases import TOLERANCES, case

SLOTS = 10
# Each sequence's slot to read, its rows, and the slots that some of those write. None is padding.
MIXED = [
    (-1, 37, {1: 4, 31: 5, 36: 6}),
    (0, 1, {0: 0}),
    (-2, 1, {0: 7}),
    (-2, 1, {0: 8}),
    (1, 2, {1: 9}),
    (2, 5, {0: 3, 4: 2}),
    (1, 3, {}),
    None,
]
DECODE = [(0, 1, {0: 0}), (-2, 1, {0: 7}), (-1, 1, {0: 4}), (1, 1, {0: 5}), None]


def step_of(target, sequences):
    """The metadata, the number of real rows, and the number of rows with padding."""
    real = [each for each in sequences if each]
    counts = [each[1] if each else 1 for each in sequences]
    writes = [each[2].get(row, -1) for each in real for row in range(each[1])]
    metadata = (
        target.tensor([[each[0] if each else -1] for each in sequences], torch.int32),
        target.tensor(writes + [-1] * (sum(counts) - len(writes)), torch.int64),
        target.tensor([0, *itertools.accumulate(counts)], torch.int32),
        target.tensor([99 * bool(each) for each in sequences], torch.int32),
    )
    return metadata, len(writes), sum(counts)


def states_of(target, *shape):
    """Those that no sequence reads hold NaN."""
    states = torch.randn(SLOTS, *shape, device=target.device)
    states[3:] = torch.nan
    return states


def conv_inputs(target, tokens, channels, width, dilation=1, bias=True):
    x = target.randn(tokens, channels + 3)[:, 3:]
    taps, shift = (torch.randn(*size, channels, device=target.device) / width for size in ([width], []))
    return (x, taps, shift if bias else None), states_of(target, max((width - 1) * dilation, 1), channels)


def scan_inputs(target, tokens, heads, groups, keys, values, decay=(1, 1), delta=False, rates=False):
    query, key = (target.randn(tokens, 2, groups, keys) * keys**-0.5).unbind(1)
    log_decay = -F.softplus(3 * torch.randn(tokens, heads, *decay, device=target.device) - 2)
    beta = torch.rand(tokens, heads, device=target.device) if delta else None
    speeds = torch.rand(heads, keys, values, device=target.device) if rates else None
    value = target.randn(tokens, heads, values + 2)[..., 2:]
    return (query, key, value, log_decay, beta, speeds), states_of(target, heads, keys, values)


def compare(target, name, inputs, states, sequences, like, *options):
    (metadata, real, _), results = step_of(target, sequences), []
    for op in (target.kernel(name), getattr(recurrent, name)):
        own, out = states.clone(), torch.full_like(like, torch.nan, memory_format=torch.contiguous_format)
        op(*inputs, own, *metadata, out, *options)
        results.append((out[:real], own))
    tolerance = TOLERANCES[target.dtype]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert results[0][0].isfinite().all()


def check_conv(target, sequences, activation="silu", **sizes):
    inputs, history = conv_inputs(target, step_of(target, sequences)[2], **sizes)
    compare(target, "conv", inputs, history, sequences, inputs[0], activation, sizes.get("dilation", 1))


def check_scan(target, sequences, **sizes):
    inputs, states = scan_inputs(target, step_of(target, sequences)[2], **sizes)
    compare(target, "scan", inputs, states, sequences, inputs[2], 0.7, sizes.get("delta", False))


CONVS = {
    "mamba": {"channels": 530, "width": 4},
    "short": {"channels": 24, "width": 3, "bias": False, "activation": ""},
    "dilated": {"channels": 7, "width": 3, "dilation": 3},
    "one_tap": {"channels": 16, "width": 1},
}
SCANS = {
    "delta": {"heads": 2, "groups": 1, "keys": 16, "values": 75, "delta": True},
    "delta_by_key": {"heads": 2, "groups": 2, "keys": 19, "values": 8, "delta": True, "decay": (19, 1)},
    "mamba2": {"heads": 4, "groups": 2, "keys": 12, "values": 24},
    "mamba": {"heads": 1, "groups": 1, "keys": 8, "values": 270, "decay": (1, 270), "rates": True},
    "everything": {
        "heads": 2,
        "groups": 1,
        "keys": 5,
        "values": 9,
        "decay": (5, 9),
        "rates": True,
        "delta": True,
    },
}
RECURRENT_CASES = [
    case(checker, f"{name}-{kind}", sequences=sequences, **sizes)
    for checker, table in ((check_conv, CONVS), (check_scan, SCANS))
    for name, sizes in table.items()
    for kind, sequences in (("mixed", MIXED), ("decode", DECODE))
]
# Those of Qwen3.5-9B, Mamba-2 2.7B, Mamba 2.8B and Kimi Linear.
FULL_SIZE_SCANS = {
    "delta": {"heads": 32, "groups": 16, "keys": 128, "values": 128, "delta": True},
    "mamba2": {"heads": 80, "groups": 1, "keys": 128, "values": 64},
    "mamba": {"heads": 1, "groups": 1, "keys": 16, "values": 5120, "decay": (1, 5120), "rates": True},
    "by_key": {"heads": 32, "groups": 32, "keys": 128, "values": 128, "delta": True, "decay": (128, 1)},
}
