"""What the Triton sampler must do, on any device. Its reference is the sampler of the host."""

import dataclasses
import itertools
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from model_executor.sampling import Sampler, host_draw
from model_executor.sampling.adjustments import adjust_logits
from model_executor.step import NOT_FINITE, RULED_OUT, Penalties, SamplingSpec, ScheduledSequence, Step
from tests.support.distributions import LOGITS, SPECS, assert_frequencies_match, intended
from tests.support.kernel_cases import case


def philox_numbers(seed, position):
    """As the kernel's: two of each block of Philox 4x32-10, whose counter is the position and the attempt."""
    for attempt in itertools.count():
        (k0, k1), (c0, c1, c2, c3) = (seed % 2**32, seed % 2**64 >> 32), (position, attempt, 0, 0)
        for _ in range(10):
            (high0, low0), (high2, low2) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
            c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
            k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
        yield from ((c0 >> 8) / 2**24, (c1 >> 8) / 2**24)


def draw_as_the_kernel(logits, spec, position):
    if not spec.temperature:
        return int(logits.argmax())
    rng = SimpleNamespace(random=philox_numbers(spec.seed, position).__next__)
    with mock.patch.object(host_draw, "_GROUP_SIZE", 128):
        return host_draw.draw_on_host(logits, spec, rng)


def fused(target, vocab_size, rows, mode="raw_logprobs"):
    return Sampler(vocab_size, target.device, 0, mode, fused_rows=rows)


def run(sampler, target, logits, specs):
    """Returns the tokens, and the logits as they were adjusted."""
    sequences = [ScheduledSequence(row, row, [0], [], True, spec) for row, spec in enumerate(specs)]
    return run_step(sampler, target, logits, sequences)


def run_step(sampler, target, logits, sequences):
    logits = logits.to(target.device, copy=True)
    result = sampler.run(Step(sequences), lambda rows: logits).result()
    return [token for (token,) in result.token_ids], logits.cpu()


EXTREMES = [
    SamplingSpec(0.0),
    SamplingSpec(1.0, top_p=1e-300),
    SamplingSpec(1.0, top_k=1),
    SamplingSpec(2.0, min_p=1.0),
    SamplingSpec(0.01, top_k=3000, top_p=0.999),
    SamplingSpec(100.0, top_k=300),
]


def check_draws(target, vocab_size, scale, rounded=False):
    """Token for token. Logits that were rounded to bf16 tie at most cuts."""
    specs = [each for each in SPECS + EXTREMES if each.top_k < vocab_size]
    specs = [dataclasses.replace(spec, seed=-7 * row**9) for row, spec in enumerate(specs)]
    logits = scale * torch.randn(len(specs), vocab_size)
    logits = logits.bfloat16().float() if rounded else logits
    logits[::2, 100:400] = -math.inf
    expected = [draw_as_the_kernel(logits[row].numpy(), spec, row + 1) for row, spec in enumerate(specs)]
    assert run(fused(target, vocab_size, len(specs)), target, logits, specs)[0] == expected


def check_top_k(target, vocab_size):
    """At this temperature the kept tokens are equally likely, so one too many or too few moves the draw."""
    specs = [SamplingSpec(1e4, top_k, seed=top_k) for top_k in (2, 3, 7, 20, 50, 129, 1500)]
    logits = torch.randn(len(specs), vocab_size)
    logits[:, :60] += 3  # as in a real vocabulary, many of the best share a group
    expected = [draw_as_the_kernel(logits[row].numpy(), spec, row + 1) for row, spec in enumerate(specs)]
    assert run(fused(target, vocab_size, len(specs)), target, logits, specs)[0] == expected


def check_adjustments(target, vocab_size):
    rng, last = np.random.default_rng(0), vocab_size - 1
    mask = rng.bytes(vocab_size // 8 + 3)
    many = rng.permutation(vocab_size)[:1500].tolist()
    penalties = Penalties(1.7, 0.25, -0.5, [*many, last, 3, 3, many[0], last], 1501)
    specs = [
        SamplingSpec(),
        SamplingSpec(logit_bias={each: rng.normal() for each in many}, banned_token_ids=[many[0], last]),
        SamplingSpec(penalties=penalties),
        SamplingSpec(token_mask=mask),
        SamplingSpec(allowed_token_ids=[0, 31, 32, last]),
        SamplingSpec(0, 0, 1, 0, None, None, {3: 4.0, last: 9.0}, [3, *many], [many[1]], penalties, mask),
    ]
    logits = torch.randn(len(specs), vocab_size)
    tokens, adjusted = run(fused(target, vocab_size, len(specs)), target, logits, specs)
    adjust_logits(logits, specs)
    torch.testing.assert_close(adjusted, logits)
    assert tokens == logits.argmax(1).tolist()


def check_penalties_over_steps(target):
    """With tokens in flight, drafts that are taken back, and more sequences than slots."""
    sampler, vocab_size = fused(target, 40, 3), 40
    histories = {key: [key, 7, 7] for key in range(5)}
    in_flight = {}
    for keys, drafts in [((0, 1, 2), 0), ((2, 0), 0), ((3,), 2), ((3, 4, 0), 0), ((1, 0), 1), ((0, 1), 0)]:
        sequences, specs = [], []
        for key in keys:
            whole = histories[key]
            known = whole[:-1] if key in in_flight and not drafts else whole[:]
            for count in range(1 + drafts * (key == keys[0])):
                drafted = [11] * count
                told = SamplingSpec(penalties=Penalties(1.5, -2.0, 0.5, known + drafted, 2, count))
                sequences.append(ScheduledSequence(key, len(whole) + count - 1, [0], [], True, told))
                specs.append(SamplingSpec(penalties=Penalties(1.5, -2.0, 0.5, whole + drafted, 2)))
        logits = torch.randn(len(specs), vocab_size)
        tokens, adjusted = run_step(sampler, target, logits, sequences)
        adjust_logits(logits, specs)
        torch.testing.assert_close(adjusted, logits)
        first_tokens = dict(
            reversed([(each.sequence_id, token) for each, token in zip(sequences, tokens, strict=True)])
        )
        in_flight = {} if drafts else first_tokens
        for key, token in first_tokens.items():
            histories[key].append(token)


def check_faults(target, temperature):
    logits = torch.tensor([[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3, [-math.inf, -math.inf, 1]])
    sampler = fused(target, 3, 4)
    for banned, last in ((None, 2), ([1], 2), ([2], RULED_OUT)):
        specs = [SamplingSpec(temperature, top_k=2, top_p=0.5, banned_token_ids=banned)] * 4
        assert run(sampler, target, logits, specs)[0] == [NOT_FINITE] * 3 + [last]
        assert sampler._last.token_ids.tolist() == [0, 0, 0, max(last, 0)]


def check_frequencies(target, spec, draws, rows=500):
    """Unseeded, so that the numbers of different rows and steps must be independent too."""
    sampler, logits = fused(target, len(LOGITS), rows), torch.from_numpy(LOGITS).expand(rows, -1).contiguous()
    token_ids = [
        each for _ in range(draws // rows) for each in run(sampler, target, logits, [spec] * rows)[0]
    ]
    assert_frequencies_match(token_ids, intended(LOGITS, spec))


SAMPLER_CASES = [
    case(check_draws, "one_tile", vocab_size=601, scale=2),
    case(check_draws, "flat_with_ties", vocab_size=6001, scale=0.3, rounded=True),
    case(check_top_k, "clustered", vocab_size=6001),
    case(check_adjustments, "two_tiles", vocab_size=2101),
    case(check_penalties_over_steps, "three_slots"),
    case(check_faults, "greedy", temperature=0),
    case(check_faults, "sampled", temperature=1),
]
