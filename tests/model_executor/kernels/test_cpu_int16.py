"""The matmul in 16-bit integers."""

import itertools

import pytest
import torch

from compilation.ops import find_kernel, reference
from compilation.ops.int16 import GROUP, INT16_BITS, int16_shapes, to_int16
from compilation.ops.packing import write_rows
from model_executor.kernels import cpu
from model_executor.kernels.cpu.matmul import Tuning
from tests.support.cpu_builds import BUILDS, in_use

pytestmark = pytest.mark.compiles

linear = find_kernel("fused_linear", "cpu")


@pytest.fixture(scope="module", autouse=True, params=BUILDS)
def load(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load_int16)
        yield


@pytest.fixture(autouse=True)
def seeded_on_three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)


def stored(matrix, parts=1):
    features = len(matrix) // parts
    shapes = int16_shapes(parts, features, matrix.shape[1], cpu.panel_width())
    weight, scales = torch.full(shapes[0], -1, dtype=torch.int32), torch.full(shapes[1], torch.nan)
    for encoded, packed in zip(to_int16(matrix), (weight, scales), strict=True):
        write_rows(encoded, packed, 0, features)
    return {"weight": weight, "scales": scales, "bits": INT16_BITS, "group": GROUP, "part_features": features}


def error(found, expected):
    """Of the worst row, relative to its length."""
    return ((found.double() - expected).norm(dim=1) / expected.double().norm(dim=1)).max()


@pytest.mark.parametrize(("features", "depth"), [(1, 1), (64, 128), (101, 72), (40, 1043)])
def test_it_equals_the_reference_and_is_close_to_fp32(features, depth):
    weight, bias = torch.randn(features, depth), torch.randn(features)
    layer = stored(weight)
    for rows in [*range(1, 15), 25, 97]:
        x = torch.randn(rows, depth + 3)[:, 3:]
        found = linear(x, bias=bias, **layer)
        # A value that lies on a tie may round the other way.
        assert error(found, reference.fused_linear(x, bias=bias, **layer)) < 3e-5
        assert error(linear(x, **layer), x.double() @ weight.double().T) < 2e-4


def test_no_sum_overflows_where_a_row_is_parallel_to_a_weight():
    spikes = [torch.arange(2 * GROUP) % GROUP < count for count in range(1, GROUP + 1)]
    weight = torch.cat([torch.stack(spikes).float(), torch.randn(200, 2 * GROUP)])
    for x in (weight, -weight):
        assert error(linear(x, **stored(weight)), x.double() @ weight.double().T) < 2e-4


def test_any_magnitude_is_kept_and_an_outlier_blurs_only_its_group():
    x, layer = torch.randn(7, 256) * torch.logspace(-12, 15, 7)[:, None], stored(torch.eye(256))
    assert error(linear(x, **layer), x) < 1e-4
    x[:, 0] *= 1e3
    assert error(linear(x, **layer)[:, GROUP:], x[:, GROUP:]) < 1e-4


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1e30])
def test_zeros_stay_zeros_and_a_fault_stays_visible_in_its_row(fault):
    x, layer = torch.randn(3, 200), stored(torch.randn(20, 200))
    x[0], x[1, 150] = 0, fault
    for found in (linear(x, **layer), reference.fused_linear(x, **layer)):
        assert not found[0].any() and not found[1].isfinite().any() and found[2].isfinite().all()


def test_a_row_depends_on_neither_batch_nor_threads_nor_tuning(monkeypatch):
    x, layer = torch.randn(130, 1100), stored(torch.randn(170, 1100))
    expected = linear(x, **layer)
    tunings = [Tuning(), Tuning(1, 0, 24, 128, tile_rows=4), Tuning(2, 4096, 1024, 4096)]
    for (threads, rows), tuning in itertools.product([(1, 1), (2, 3), (3, 9), (2, 17), (16, 100)], tunings):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(linear(x[-rows:], **layer, tuning=tuning), expected[-rows:])


@pytest.mark.parametrize(("parts", "activation"), [(1, "gelu"), (2, "silu")])
def test_fused_work_equals_the_reference(parts, activation):
    x, layer = torch.randn(40, 200), stored(torch.randn(75 * parts, 200) / 14, parts)
    layer |= {"norm": torch.rand(200), "centered": True, "eps": 0.1, "bias": torch.randn(75 * parts)}
    layer |= {"activation": activation, "residual": torch.randn(40, 75)}
    assert error(linear(x, **layer), reference.fused_linear(x, **layer)) < 3e-5
