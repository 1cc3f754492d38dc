"""Distributions worked out by sorting, and a statistical test of draws against them."""

import numpy as np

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


def misfit(token_ids, probabilities):
    """Pearson's statistic in standard deviations above its mean, with the rare tokens pooled."""
    counts, expected = np.bincount(token_ids, minlength=len(probabilities)), probabilities * len(token_ids)
    cells = np.where(expected >= 10, np.arange(len(counts)), expected.argmax())
    cells[(expected > 0) & (expected < 10)] = len(counts)
    counts, expected = np.bincount(cells, counts), np.bincount(cells, expected)
    used = expected > 0
    statistic, freedom = ((counts - expected)[used] ** 2 / expected[used]).sum(), used.sum() - 1
    return (statistic - freedom) / (2 * freedom) ** 0.5


def assert_frequencies_match(token_ids, probabilities):
    assert probabilities[token_ids].all()
    assert misfit(token_ids, probabilities) < 3.5
    # The test has the power to see a temperature that is a fifth off.
    skewed = probabilities**1.25
    assert misfit(token_ids, skewed / skewed.sum()) > 3.5
