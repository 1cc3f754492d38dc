import pytest

from compiled_llm.explain.costs import Cost
from compiled_llm.explain.timings import Call, Round, summarize_rounds

READS, MULTIPLIES = Cost(bytes=5 * 10**6), Cost(bytes=1000, flops=2 * 10**8)


def summary(rounds, cores_taken=0.0):
    """Each round is the milliseconds of a step, of two calls that read, and of one that multiplies."""
    kernels = [("reads", READS), ("reads", READS), ("multiplies", MULTIPLIES)]
    timed = [
        Round(
            step / 1e3, [Call(name, ms / 1e3, cost) for (name, cost), ms in zip(kernels, calls, strict=True)]
        )
        for step, *calls in rounds
    ]
    return summarize_rounds(timed, cores_taken, gb_per_second=10, gflop_per_second=100)


def test_a_stall_in_every_round_moves_no_figure():
    found = summary([(10, 18, 1, 8), (10, 1, 18, 8), (30, 1, 1, 26)])
    rows = [(row["name"], row["calls"], row["seconds"], row["share"]) for row in found["kernels"]]
    assert rows == [("multiplies", 1, 0.008, pytest.approx(0.8)), ("reads", 2, 0.002, pytest.approx(0.2))]
    assert (found["step_seconds"], found["warnings"]) == (0.01, [])


def test_each_kernel_is_held_against_the_limit_that_binds_it():
    found = summary([(10, 1, 1, 8)])
    shares = [(row["limit"], row["share_of_limit"]) for row in (*found["kernels"], found["total"])]
    assert shares[:2] == [("arithmetic", pytest.approx(0.25)), ("memory", pytest.approx(0.5))]
    assert shares[2][1] == pytest.approx(0.3)


def test_the_spread_marks_only_the_kernel_that_varies():
    found = summary([(10, 1, 1, 8), (10, 2, 1, 8), (10, 3, 1, 8)])
    assert [(row["median_seconds"], row["unsteady"]) for row in found["kernels"]] == [
        (0.008, False),
        (0.003, True),
    ]


@pytest.mark.parametrize(
    ("rounds", "cores_taken", "warning"),
    [
        ([(10, 1, 1, 8), (20, 1, 1, 8), (20, 1, 1, 8)], 0, "10.00 ms at best and 20.00 ms in the median"),
        ([(10, 1, 1, 8), (10, 1, 1, 16), (10, 1, 1, 16)], 0, "its kernels 10.00 ms and 18.00 ms"),
        ([(60, 1, 1, 72)], 0, "add up to 74.00 ms, which is more than the whole step's 60.00 ms"),
        ([(10, 1, 1, 8)], 1.5, "Other programs took 1.5 of the step's cores"),
    ],
)
def test_figures_that_cannot_be_trusted_come_with_a_warning(rounds, cores_taken, warning):
    (found,) = summary(rounds, cores_taken)["warnings"]
    assert warning in found
