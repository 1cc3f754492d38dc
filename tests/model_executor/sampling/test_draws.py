"""Both ways of drawing, against a distribution worked out by sorting."""

import numpy as np
import pytest
import torch

from model_executor.sampling.device_draw import draw_on_device, processed_logits
from model_executor.sampling.host_draw import draw_on_host
from model_executor.step import SamplingSpec

VOCAB, DRAWS = 601, 6000
SPECS = [
    SamplingSpec(1.0),
    SamplingSpec(0.8, top_p=0.95),
    SamplingSpec(2.0, top_p=0.3),
    SamplingSpec(1.3, top_k=12),
    SamplingSpec(1.0, min_p=0.1),
    SamplingSpec(1.5, top_k=40, top_p=0.7, min_p=0.02),
]
LOGITS = 2 * np.random.default_rng(0).standard_normal(VOCAB, dtype=np.float32)


def intended(logits, spec):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / spec.temperature)
    order = np.argsort(-weights)
    order = order[weights[order] >= spec.min_p][: spec.top_k or None]
    shares = weights[order] / weights[order].sum()
    if spec.top_p < 1:
        order = order[np.cumsum(shares) - shares < spec.top_p]
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights[order] / weights[order].sum()
    return probabilities


def on_host(logits, spec, count):
    rng = np.random.default_rng(1)
    return [draw_on_host(logits, spec, rng) for _ in range(count)]


def on_device(logits, spec, count):
    uniforms = np.random.default_rng(1).random(count)
    return draw_on_device(torch.from_numpy(logits).expand(count, -1), [spec] * count, uniforms).tolist()


def misfit(token_ids, probabilities):
    """Pearson's statistic in standard deviations above its mean, with the rare tokens pooled."""
    counts, expected = np.bincount(token_ids, minlength=len(probabilities)), probabilities * len(token_ids)
    cells = np.where(expected >= 10, np.arange(len(counts)), expected.argmax())
    cells[(expected > 0) & (expected < 10)] = len(counts)
    counts, expected = np.bincount(cells, counts), np.bincount(cells, expected)
    used = expected > 0
    statistic, freedom = ((counts - expected)[used] ** 2 / expected[used]).sum(), used.sum() - 1
    return (statistic - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize("draw", [on_host, on_device])
@pytest.mark.parametrize("spec", SPECS)
def test_frequencies_match_the_intended_distribution(draw, spec):
    token_ids, probabilities = draw(LOGITS, spec, DRAWS), intended(LOGITS, spec)
    assert probabilities[token_ids].all()
    assert misfit(token_ids, probabilities) < 3.5
    # The test has the power to see a temperature that is a fifth off.
    skewed = probabilities**1.25
    assert misfit(token_ids, skewed / skewed.sum()) > 3.5


@pytest.mark.parametrize("scale", [0.01, 1, 5])
def test_a_mixed_batch_is_cut_exactly_where_sorting_cuts(scale):
    logits = scale * np.random.default_rng(2).standard_normal((len(SPECS), 5000), dtype=np.float32)
    processed = processed_logits(torch.from_numpy(logits), SPECS).softmax(dim=1).numpy()
    for row, spec in enumerate(SPECS):
        np.testing.assert_allclose(processed[row], intended(logits[row], spec), rtol=1e-4)


@pytest.mark.parametrize("draw", [on_host, on_device])
def test_extreme_settings(draw):
    for spec in (SamplingSpec(1.0, top_p=1e-300), SamplingSpec(1.0, top_k=1), SamplingSpec(2.0, min_p=1.0)):
        assert set(draw(LOGITS, spec, 50)) == {LOGITS.argmax()}
    tied = np.array([-np.inf, 3, 0, 3, -np.inf], dtype=np.float32)
    assert set(draw(tied, SamplingSpec(1.0, top_p=0.1), 50)) == {1, 3}
    assert set(draw(tied, SamplingSpec(2.0, top_k=4), 200)) == {1, 2, 3}


@pytest.mark.parametrize("draw", [on_host, on_device])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_overflowed_logits_still_give_an_id_in_range(draw, value):
    logits = np.array([0, value, 1], dtype=np.float32)
    assert set(draw(logits, SamplingSpec(1.0, top_k=2, top_p=0.5), 5)) <= {0, 1, 2}


def test_the_ends_of_the_unit_interval_pick_no_impossible_token():
    logits = torch.tensor([[-torch.inf, 0, 0, -torch.inf]] * 2)
    assert draw_on_device(logits, [SamplingSpec(1.0)] * 2, [0.0, 1 - 2**-53]).tolist() == [1, 2]
