"""The Triton sampler under the interpreter."""

import dataclasses

import pytest
import torch

from model_executor.step import Penalties, SamplingSpec, ScheduledSequence, Sequel, Step
from tests.support.distributions import DRAWS, LOGITS, SPECS, assert_frequencies_match, intended
from tests.support.fused_sampler_cases import (
    SAMPLER_CASES,
    check_frequencies,
    draw_as_the_kernel,
    fused,
    run_step,
)
from tests.support.kernel_cases import Target

triton = pytest.importorskip("triton")

pytestmark = [
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="Triton's interpreter is off"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

CPU = Target("triton")


@pytest.mark.parametrize("case", SAMPLER_CASES, ids=str)
def test_the_kernels_equal_the_hosts_sampler(case):
    case.check(CPU)


@pytest.mark.parametrize("spec", SPECS)
def test_the_draw_that_the_kernels_equal_has_the_intended_frequencies(spec):
    seeded = dataclasses.replace(spec, seed=5)
    token_ids = [draw_as_the_kernel(LOGITS, seeded, position) for position in range(DRAWS)]
    assert_frequencies_match(token_ids, intended(LOGITS, spec))


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "draws"), [(SPECS[0], 1000), (SPECS[1], 1000)])
def test_unseeded_frequencies_match_the_intended_distribution(spec, draws):
    """The interpreter is too slow for more; the GPU's tests take every spec."""
    check_frequencies(CPU, spec, draws, rows=50)


def penalized(history):
    spec = SamplingSpec(penalties=Penalties(1.0, 1.0, 0.0, history, 1))
    return ScheduledSequence(0, len(history) - 1, [0], [], True, spec)


def test_a_plan_does_not_grow_with_the_context():
    sizes = []
    for length in (10, 10000):
        draw, history = fused(CPU, 8, 1)._fused, [1] * length
        draw.draw(draw.plan([penalized(history)], [], may_stage=False), torch.zeros(1, 8))
        sizes.append(len(draw.plan([penalized([*history, 2])], [], may_stage=False).words))
    assert sizes[0] == sizes[1]


def test_a_step_that_an_exception_cut_short_loses_no_count():
    sampler = fused(CPU, 4, 1)
    run_step(sampler, CPU, torch.zeros(1, 4), [penalized([0, 1])])
    sampler.stage(Step([penalized([0, 1, 2])]))  # and the graph never runs
    sampler.stage(None)
    assert run_step(sampler, CPU, torch.zeros(1, 4), [penalized([0, 1, 2])])[1].tolist() == [[0, -1, -1, 0]]


@pytest.mark.parametrize("length", [3, 3000], ids=["in_the_graph", "too_long_for_its_buffer"])
def test_a_staged_step_is_adjusted_once_and_padding_rows_never(length):
    sampler, logits = fused(CPU, 4, 1), torch.zeros(2, 4)
    sampler.stage(step := Step([penalized([1] * length)]))
    sampler.run_staged(logits)
    assert bool(logits.any()) == (length == 3)
    assert sampler.run(step, lambda rows: logits[:1]).result().token_ids == [[0]]
    sampler.stage(None)
    sampler.run_staged(logits)
    assert logits.tolist() == [[0, 1 - length, 0, 0], [0] * 4]


@pytest.mark.parametrize("is_interposed", [False, True])
def test_a_sequel_keeps_its_specs_and_scored_rows_even_if_another_step_came_between(is_interposed):
    def run(step):
        logits = torch.zeros(2, 4)
        sampler.stage(step)
        sampler.run_staged(logits)
        return sampler.run(step, lambda rows: logits).result()

    sampler, specs = fused(CPU, 4, 2), [SamplingSpec(logit_bias={2: 1.0}), SamplingSpec(num_logprobs=1)]
    first, second = ([ScheduledSequence(n, at, None, [], True, specs[n]) for n in (0, 1)] for at in (5, 6))
    run(Step(first))
    if is_interposed:
        run(Step([ScheduledSequence(n, 0, [1], [], True, specs[1 - n]) for n in (0, 1)]))
    result = run(Step(second, sequel=Sequel(first, [])))
    assert result.token_ids == [[2], [0]] and list(result.logprobs) == [1]
