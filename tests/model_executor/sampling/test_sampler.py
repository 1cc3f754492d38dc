import math

import pytest
import torch

from model_executor.sampling import Sampler, logprobs
from model_executor.sampling import sampler as sampler_module
from model_executor.sampling.adjustments import adjust_logits
from model_executor.step import (
    NOT_FINITE,
    RULED_OUT,
    Penalties,
    PromptLogprobsSpec,
    SamplingSpec,
    ScheduledSequence,
    Step,
)

VOCAB = 50
LOGITS = torch.randn(40, VOCAB, generator=torch.Generator().manual_seed(0))


def decodes(specs, start=0):
    return Step([ScheduledSequence(index, start, [0], [0], True, spec) for index, spec in enumerate(specs)])


def run(step, logits=LOGITS, mode="raw_logprobs", seed=0):
    return Sampler(logits.shape[1], "cpu", seed, mode).run(step, lambda rows: logits[rows]).result()


def test_greedy_rows_stay_greedy_beside_sampled_ones():
    tokens = run(decodes([SamplingSpec(0), SamplingSpec(0.8), SamplingSpec(0)] * 10)).token_ids
    is_best = [token_ids == [LOGITS[row].argmax()] for row, token_ids in enumerate(tokens)]
    assert all(is_best[0::3] + is_best[2::3]) and not all(is_best[1::3])


def test_only_the_last_row_of_a_finished_chunk_gets_logits():
    chunk, whole = ScheduledSequence(0, 0, [1, 2, 3], [0], False), ScheduledSequence(1, 0, [1, 2], [1], True)
    assert run(Step([chunk, whole])).token_ids == [[], [LOGITS[4].argmax()]]
    sampled = Sampler(VOCAB, "cpu", 0, "raw_logprobs").run(Step([chunk]), lambda rows: pytest.fail("no row"))
    assert (sampled.token_ids.tolist(), sampled.result().token_ids) == ([], [[]])


@pytest.mark.parametrize("num_others", [1, 7, 47])
def test_a_seeded_row_is_bit_equal_alone_and_among_others(num_others):
    spec, other = SamplingSpec(1.0, top_p=0.9, seed=-5, num_logprobs=3), SamplingSpec(1.0, num_logprobs=9)
    logits = LOGITS[:1].expand(48, -1)
    alone, among = run(decodes([spec]), logits), run(decodes([other] * num_others + [spec]), logits, seed=1)
    assert among.logprobs[num_others] == alone.logprobs[0]


def test_draws_vary_with_the_position_and_the_engines_seed():
    assert len({run(decodes([SamplingSpec(1.0, seed=0)], start)).token_ids[0][0] for start in range(10)}) > 3
    step = decodes([SamplingSpec(1.0)] * 10)
    assert run(step, seed=1) == run(step, seed=1) != run(step, seed=2)


def test_adjustments_touch_only_their_own_row():
    specs = [
        SamplingSpec(),
        SamplingSpec(logit_bias={0: 1.5, 3: -1}),
        SamplingSpec(penalties=Penalties(2.0, 0.25, 0.125, [0, 1, 1, 2, 2, 2], num_prompt_tokens=2)),
        SamplingSpec(allowed_token_ids=[1, 3], banned_token_ids=[3], logit_bias={0: 100, 1: 1}),
    ]
    logits = torch.tensor([[4.0, -2, 2, 1]] * 4)
    adjust_logits(logits, specs)
    assert logits.tolist() == [
        [4, -2, 2, 1],
        [5.5, -2, 2, 0],
        [2, -4 - 0.25 - 0.125, 1 - 0.75 - 0.125, 1],
        [-math.inf, -1, -math.inf, -math.inf],
    ]


@pytest.mark.parametrize(
    ("mode", "expected", "rank"),
    [
        ("raw_logits", 1.0, 3),
        ("raw_logprobs", 1 - math.log(sum(map(math.exp, range(4)))), 3),
        ("processed_logits", 42.0, 1),
        ("processed_logprobs", 0.0, 1),
    ],
)
def test_logprobs_modes(mode, expected, rank):
    spec = SamplingSpec(0.5, top_k=1, logit_bias={1: 20}, num_logprobs=2)
    (entry,) = run(decodes([spec]), torch.arange(4.0)[None], mode).logprobs[0]
    assert (entry.token_id, entry.logprob, entry.rank) == (1, pytest.approx(expected), rank)
    assert (entry.top_logprobs[1] == -math.inf) == mode.startswith("processed")


def test_prompt_logprobs_come_in_bounded_chunks_from_a_reused_buffer(monkeypatch):
    monkeypatch.setattr(sampler_module, "_CHUNK_LOGITS", 4 * VOCAB)
    buffer, targets = torch.empty(4, VOCAB), list(range(10))
    scored = ScheduledSequence(7, 0, [0] * 13, [0], True, prompt_logprobs=PromptLogprobsSpec(2, targets, 1))
    step = Step([ScheduledSequence(6, 0, [0] * 3, [1], False), scored])
    sampler = Sampler(VOCAB, "cpu", 0, "raw_logprobs")
    result = sampler.run(step, lambda rows: buffer[: len(rows)].copy_(LOGITS[rows])).result()
    expected = LOGITS[5:15].log_softmax(dim=1)
    assert [entry.logprob for entry in result.prompt_logprobs[7]] == expected.diagonal().tolist()
    assert [entry.top_token_ids for entry in result.prompt_logprobs[7]] == expected.argmax(1, True).tolist()
    assert result.token_ids == [[], [LOGITS[15].argmax()]]


def test_a_batch_of_several_chunks_equals_one_chunk(monkeypatch):
    step = decodes([SamplingSpec(1.0, seed=row, num_logprobs=row % 3 or None) for row in range(10)])
    whole = run(step)
    monkeypatch.setattr(sampler_module, "_CHUNK_LOGITS", 4 * VOCAB)
    assert run(step) == whole


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_off_the_cpu_no_value_is_read_before_the_result(monkeypatch, mode):
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    for module in (sampler_module, logprobs):
        monkeypatch.setattr(module, "start_download", lambda tensor: tensor)
    penalties = Penalties(1.1, 0.1, 0.1, [1, 2, 3], 1)
    step = decodes([SamplingSpec(), SamplingSpec(0.7, 5, 0.9, 0.1, 3, 2, {1: 1.0}, [1, 2], [2], penalties)])
    step.sequences[0].prompt_logprobs = PromptLogprobsSpec(0, [4], 2)
    sampler = Sampler(VOCAB, "meta", 0, mode)
    token_ids = sampler.run(step, lambda rows: torch.empty(len(rows), VOCAB, device="meta")).token_ids
    assert (token_ids.shape, token_ids.dtype, token_ids.is_meta) == ((2,), torch.int64, True)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_gives_no_token(on_host, temperature):
    logits = torch.tensor([[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3, [-math.inf, -math.inf, 1]])
    sampler = Sampler(3, "cpu", 0, "raw_logprobs")
    sampler._on_host = on_host
    for banned, last in ((None, 2), ([1], 2), ([2], RULED_OUT)):
        step = decodes([SamplingSpec(temperature, top_k=2, num_logprobs=1, banned_token_ids=banned)] * 4)
        sampled = sampler.run(step, lambda rows: logits[rows])
        assert sampled.result().token_ids == [[NOT_FINITE]] * 3 + [[last]]
        assert sampled.token_ids.tolist() == [0, 0, 0, max(last, 0)]  # which the next step embeds
