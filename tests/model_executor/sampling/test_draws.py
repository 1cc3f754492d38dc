"""Both ways of drawing, against a distribution worked out by sorting."""

import numpy as np
import pytest
import torch

from model_executor.sampling.device_draw import draw_on_device, processed_logits
from model_executor.sampling.host_draw import draw_on_host
from model_executor.step import SamplingSpec
from tests.support.distributions import DRAWS, LOGITS, SPECS, assert_frequencies_match, intended


def on_host(logits, spec, count):
    rng = np.random.default_rng(1)
    return [draw_on_host(logits, spec, rng) for _ in range(count)]


def on_device(logits, spec, count):
    uniforms = np.random.default_rng(1).random(count)
    return draw_on_device(torch.from_numpy(logits).expand(count, -1), [spec] * count, uniforms).tolist()


@pytest.mark.parametrize("draw", [on_host, on_device])
@pytest.mark.parametrize("spec", SPECS)
def test_frequencies_match_the_intended_distribution(draw, spec):
    assert_frequencies_match(draw(LOGITS, spec, DRAWS), intended(LOGITS, spec))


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
