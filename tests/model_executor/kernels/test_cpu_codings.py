"""The CPU kernels of each coding, against the weights that its codes stand for."""

import pytest
import torch

from compilation.ops import find_kernel, reference
from compilation.ops.quantized import rounded_rows
from model_executor.kernels import cpu
from model_executor.kernels.cpu.matmul import Tuning
from tests.support.codings import CODINGS, packed_codes, random_codes
from tests.support.cpu_builds import BUILDS, in_use
from tests.support.kernel_cases import assert_matches
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

# Each has a library of its own, and the engines' tests build these anyway.
QUICK = ("4-linear-nested_minimum", "5-linear-nested", "6-linear-nested_halves")


@pytest.fixture(scope="module", params=BUILDS)
def load(request, cache_root):
    with in_use(request.param, cache_root) as load:
        yield load


@pytest.fixture(params=[name if name in QUICK else slow(name) for name in CODINGS])
def coding(request, load):
    torch.manual_seed(0)
    load(cpu.load_quantized, CODINGS[request.param].number)
    threads = torch.get_num_threads()
    yield CODINGS[request.param]
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("features", "depth"), [(75, 200), (40, 1300)])
def test_a_row_is_right_and_the_same_in_any_batch(coding, features, depth):
    matrix, linear = random_codes(coding, 2 * features, depth), find_kernel("fused_linear", "cpu")
    weights, stored = matrix.dequantized().double(), packed_codes(matrix, cpu.panel_width(), parts=2)
    x = torch.randn(110, depth)
    x[-1], x[-2] = 1, -1  # With the extreme codes of the first features, a 16-bit sum is at its limit.
    for quantize in [False, True][: 1 + (coding.levels != "e4m3")]:
        torch.set_num_threads(3)
        whole = linear(x, part_features=features, **stored, quantize=quantize)
        assert_matches(whole, ((rounded_rows(x) if quantize else x).double() @ weights.T).float())
        assert_matches(whole, reference.fused_linear(x, part_features=features, **stored, quantize=quantize))
        for rows in (*range(1, 10), 13, 17):
            torch.set_num_threads(1 + rows % 3)
            tuning = (
                Tuning(block_rows=1, slice=128)
                if rows == 3
                else Tuning(block_rows=12, slice=128)
                if rows > 9
                else Tuning()
            )
            part = linear(x[-rows:], part_features=features, **stored, quantize=quantize, tuning=tuning)
            assert torch.equal(part, whole[-rows:])


def test_rows_of_a_table(coding):
    matrix, ids = random_codes(coding, 75, 300), torch.randperm(75)
    stored = packed_codes(matrix, cpu.panel_width())
    for rows in (reference.quantized_rows, find_kernel("quantized_rows", "cpu")):
        torch.testing.assert_close(
            rows(features=ids, depth=300, **stored), matrix.dequantized()[ids], rtol=0, atol=1e-7
        )


@pytest.mark.parametrize("quantize", [False, True])
def test_experts_of_two_codings(load, quantize):
    torch.manual_seed(0)
    load(cpu.load)

    def stack(name, features, depth, parts):
        load(cpu.load_quantized, CODINGS[name].number)
        experts = [
            packed_codes(random_codes(CODINGS[name], parts * features, depth), cpu.panel_width(), parts)
            for _ in range(3)
        ]
        return (
            [torch.stack([each[key] for each in experts]) for key in ("weight", "scales")],
            experts[0]["bits"],
            experts[0]["group"],
        )

    (first, *coded), (second, *down_coded) = stack(QUICK[0], 40, 72, 2), stack(QUICK[2], 72, 40, 1)
    inputs = (
        torch.randn(9, 72),
        torch.randn(9, 3),
        *first,
        *second,
        40,
        *coded,
        2,
        True,
        "silu",
        *down_coded,
        quantize,
    )
    assert_matches(find_kernel("quantized_experts", "cpu")(*inputs), reference.quantized_experts(*inputs))
    inputs = (
        torch.randn(9, 1, 40),
        torch.randint(3, (9, 2)),
        second[0],
        72,
        second[1],
        *down_coded,
        quantize,
    )
    assert_matches(find_kernel("routed_linear", "cpu")(*inputs), reference.routed_linear(*inputs))
