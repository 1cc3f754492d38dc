"""The Triton sampler on a real device."""

import pytest

from tests.gpu.device import HALF
from tests.support.distributions import SPECS
from tests.support.fused_sampler_cases import SAMPLER_CASES, check_draws, check_frequencies, check_top_k

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", SAMPLER_CASES, ids=str)
def test_it_equals_the_hosts_sampler(case):
    case.check(HALF)


@pytest.mark.parametrize(("scale", "rounded"), [(4, False), (3, True)])
def test_at_the_size_of_a_vocabulary(scale, rounded):
    check_draws(HALF, 128256, scale, rounded)
    check_top_k(HALF, 128256)


@pytest.mark.parametrize("spec", SPECS)
def test_frequencies_match_the_intended_distribution(spec):
    check_frequencies(HALF, spec, draws=100_000)
