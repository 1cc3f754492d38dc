"""The kernels over bf16 weights, in 12 bits and in 16, with rows in fp32 and in bf16."""

import itertools

import pytest
import torch

from compilation.ops import find_kernel, reference
from compilation.ops.bfloat import as_multiplied, spilled_panels, unpack_bfloat
from model_executor.kernels import cpu
from model_executor.kernels.cpu.matmul import Tuning
from model_executor.kernels.cpu.packing import write_bfloat_rows
from tests.support.cpu_builds import BUILDS, bfloat_weight, in_use
from tests.support.kernel_cases import Target, assert_result_matches
from tests.support.lora_cases import Case
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

linear = find_kernel("fused_linear", "cpu")


@pytest.fixture(scope="module", autouse=True, params=BUILDS)
def load(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load)
        load(cpu.load_bfloat_packing)
        yield load


@pytest.fixture(params=[(12, 1), (12, 2), slow((16, 1)), slow((16, 2))], ids=str)
def layout(request, load, monkeypatch):
    """The bits and the group."""
    load(cpu.load_bfloat, *request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    return request.param


def unpacked(stored, features, depth):
    return unpack_bfloat(stored["weight"], stored["scales"], features, depth)


def with_outliers(features, depth):
    """Its first panels spill, and the others have corrections, some side by side and at the ends."""
    weight = torch.randn(features, depth) * 0.05
    weight[:3] *= torch.logspace(-20, 0, depth)
    weight[-1, :2], weight[-1, -1], weight[-2, -1] = 3e4, -0.0, 1e-30
    return weight.bfloat16()


WEIGHTS = {
    "every value": lambda: torch.randperm(2**16).short().view(torch.bfloat16).view(128, 512),
    "outliers": lambda: with_outliers(150, 1043),
    "half zeros": lambda: torch.randn(70, 256).relu().bfloat16(),
    "zeros": lambda: torch.zeros(2, 1).bfloat16(),
}


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_packing_gives_back_every_bit(kind, bits):
    torch.manual_seed(0)
    weight = WEIGHTS[kind]()
    features, depth = weight.shape
    halves, whole = (bfloat_weight(weight, parts, bits) for parts in (2, 1))
    assert torch.equal(unpacked(halves, features // 2, depth).view(torch.int16), weight.view(torch.int16))
    ids = torch.randperm(features)
    for rows in (reference.quantized_rows, find_kernel("quantized_rows", "cpu")):
        found = rows(whole["weight"], whole["scales"], ids, depth, bits, 1)
        assert torch.equal(found.view(torch.int32) >> 16, weight[ids].view(torch.int16).int())


def test_only_panels_that_pack_badly_spill():
    torch.manual_seed(0)
    stored = bfloat_weight(with_outliers(128, 2048))
    assert spilled_panels(stored["weight"]).flatten().tolist() == [True] + [False] * (
        128 // cpu.panel_width() - 1
    )
    assert stored["scales"][0, 1:].eq(255).all()
    assert stored["weight"].nbytes < 0.76 * 128 * 2048 * 2


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize(("first", "end"), [(0, 1), (5, 40), (40, 50), (33, 86)])
def test_writing_some_features_keeps_the_others(bits, first, end):
    old, new = with_outliers(86, 300), with_outliers(86, 300).flip(0)
    stored = bfloat_weight(old, 2, bits)
    # In another type and layout, as an update may be.
    write_bfloat_rows(new.float().T.contiguous().T[first:end], stored["weight"], stored["scales"], first, 43)
    assert torch.equal(unpacked(stored, 43, 300), torch.cat([old[:first], new[first:end], old[end:]]))


@pytest.mark.parametrize(("features", "depth"), [(1, 1), (64, 32), (101, 72), (19, 1043), slow(9, 9001)])
def test_matmul_equals_torch_for_any_shape(layout, features, depth):
    """On short binary fractions, whose sums are exact in any order."""
    weight, bias = (torch.randint(-64, 64, (2 * features, depth)) / 256).bfloat16(), torch.randn(2 * features)
    whole, halves = (bfloat_weight(weight, parts, *layout) for parts in (1, 2))
    for rows in [*range(1, 15), 17, 25, 33, 97]:
        x = (torch.randint(-8, 9, (rows, depth + 3)) / 8)[:, 3:]
        x[:, -1] = 1
        product = (x.double() @ weight.double().T).float()
        assert torch.equal(linear(x, part_features=2 * features, **whole), product)
        gated = linear(x, part_features=features, bias=bias, activation="silu", **halves)
        assert_result_matches(gated, reference.gated_activation(product + bias, "silu"))


@pytest.mark.parametrize("rows", [1, 2, 5, 100])
def test_the_matmul_reads_corrections_and_spills(layout, rows):
    weight = with_outliers(100, 1100)
    inputs = torch.tensor([1099, 0, 1, *torch.randint(1100, (97,))])[:rows]
    found = linear(torch.eye(1100)[inputs], part_features=100, **bfloat_weight(weight, 1, *layout))
    assert torch.equal(found, weight.T[inputs].float())


def test_rows_are_rounded_as_the_reference_does_and_only_if_asked(layout):
    x, weight = torch.randn(7, 64) * torch.logspace(-20, 20, 7)[:, None], torch.eye(64).bfloat16()
    x[0] = 0
    found = linear(x, part_features=64, **bfloat_weight(weight, 1, *layout))
    assert torch.equal(found, as_multiplied(x, *layout)) and torch.equal(found, x) == (layout[1] == 1)
    assert ((found - x).abs() <= 2**-8 * x.abs()).all()
    x[3, 5] = torch.nan
    is_nan = linear(x, part_features=64, **bfloat_weight(weight, 1, *layout)).isnan()
    assert is_nan[3].all() and is_nan.sum() == 64


def test_a_row_depends_on_neither_batch_nor_threads_nor_tuning(layout, monkeypatch):
    x, stored = torch.randn(130, 1100), bfloat_weight(with_outliers(70, 1100), 1, *layout)
    expected = linear(x, part_features=70, **stored)
    tunings = [Tuning(), Tuning(1, 0, 24, 128, tile_rows=4), Tuning(2, 4096, 1024, 4096, first_rows=3)]
    for (threads, rows), tuning in itertools.product([(1, 1), (2, 3), (3, 9), (2, 17), (16, 100)], tunings):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(linear(x[-rows:], part_features=70, **stored, tuning=tuning), expected[-rows:])


def test_any_number_of_rows_is_cut_into_tiles_that_exist(layout):
    x, stored = torch.randn(100, 200), bfloat_weight(with_outliers(40, 200), 1, *layout)
    expected = torch.cat([linear(row, part_features=40, **stored) for row in x.split(1)])
    for rows, tallest, first in itertools.product(range(2, 101), (0, 4, 7, 8), (0, 3, 8, 12)):
        tuning = Tuning(tile_rows=tallest, first_rows=first)
        assert torch.equal(linear(x[:rows], part_features=40, **stored, tuning=tuning), expected[:rows])


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu", "relu", "relu2"])
@pytest.mark.parametrize("parts", [1, 2])
def test_an_activation_does_not_depend_on_which_outputs_go_together(layout, monkeypatch, activation, parts):
    x, residual = torch.randn(30, 64), torch.randn(30, 300)
    layer = {"part_features": 300, "bias": torch.randn(parts * 300), "activation": activation}
    layer |= bfloat_weight((torch.randn(parts * 300, 64) / 4).bfloat16(), parts, *layout)
    expected = linear(x, residual=residual, **layer)
    assert_result_matches(expected, reference.fused_linear(x, residual=residual, **layer))
    for threads, rows in [(1, 1), (2, 2), (1, 30), (7, 13)]:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(linear(x[:rows], residual=residual[:rows], **layer), expected[:rows])


def test_fused_work_equals_the_ops_apart(layout, load):
    load(cpu.load_lora)
    case, kernel = Case(40, 72, (75, 75), ((16, 3), (0, 20))), Target("cpu").kernel
    (_, x, *adapters), _ = case.inputs(Target("cpu"))
    x, norm, residual = x.nan_to_num(1.0), torch.rand(72), torch.randn(len(x), 75)
    layer = {
        "part_features": 75,
        "bias": torch.randn(150),
        **bfloat_weight(with_outliers(150, 72) / 99, 2, *layout),
    }
    rows, needed = kernel("rms_norm")(x, norm, 0.1), torch.arange(len(x)) % 5 != 1
    product = linear(rows, **layer)
    assert_result_matches(product, reference.fused_linear(rows, **layer))
    apart = kernel("gated_activation")(kernel("add_lora")(product, rows, *adapters), "silu") + residual
    layer |= dict(zip(("slots", "ranks", "down", "up", "widths"), adapters, strict=True))
    fused = linear(x, norm=norm, eps=0.1, activation="silu", residual=residual, needed=needed, **layer)
    assert torch.equal(fused, apart * needed[:, None])


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(layout, tokens):
    gate_up, down = (torch.randn(5, *shape).bfloat16() / 8 for shape in ((86, 72), (72, 43)))
    down[2, :3] *= torch.logspace(-20, 0, 43)
    first, second = bfloat_weight(gate_up, 2, *layout), bfloat_weight(down, 1, *layout)
    stacks = first["weight"], first["scales"], second["weight"], second["scales"]
    mixed = torch.randn(tokens, 72), torch.randn(tokens, 5), *stacks, 43, *layout, 2, True, "silu"
    actual, expected = find_kernel("quantized_experts", "cpu")(*mixed), reference.quantized_experts(*mixed)
    # The last bits of the first product can tip a rounding before the second.
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 if layout[1] == 1 else 2e-3)
    routed = torch.randn(tokens, 2, 43), torch.randint(5, (tokens, 2)), stacks[2], 72, stacks[3], *layout
    assert_result_matches(find_kernel("routed_linear", "cpu")(*routed), reference.routed_linear(*routed))


def test_a_weight_of_another_form_is_refused(layout):
    stored = bfloat_weight(torch.zeros(8, 64), 1, *layout)
    for x, changes in [(torch.zeros(1, 96), {}), (torch.zeros(1, 64), {"bits": 28 - layout[0]})]:
        with pytest.raises(ValueError, match="not packed"):
            cpu.matmul.fused_linear(x, part_features=8, **stored | changes)
