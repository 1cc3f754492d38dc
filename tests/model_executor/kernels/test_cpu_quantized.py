"""The CPU kernels over quantized weights and an int8 cache, and the work that is fused into a matmul."""

import itertools

import pytest
import torch

from compilation.ops import find_kernel, reference
from compilation.ops.cache import from_cache, to_cache
from compilation.ops.packing import packed_shape
from compilation.ops.quantized import from_scaled_int8, to_scaled_int8, to_words
from model_executor.kernels import cpu
from model_executor.kernels.cpu.matmul import Tuning
from tests.support import kernel_cases
from tests.support.cpu_builds import BUILDS, in_use
from tests.support.kernel_cases import (
    ATTENTION_CASES,
    IMPORTED_ATTENTION_CASES,
    Target,
    assert_matches,
    pack_weight,
)

pytestmark = pytest.mark.compiles

ROWS = [*range(1, 11), 13, 25, 130]


@pytest.fixture(scope="module", autouse=True, params=BUILDS)
def library(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load)
        load(cpu.load_quantized, 4)
        load(cpu.load_quantized, 8)
        yield


@pytest.fixture(autouse=True)
def seeded_with_three_threads():
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def packed(matrix, parts=1):
    target = matrix.new_empty(packed_shape(parts, len(matrix) // parts, matrix.shape[1], cpu.panel_width()))
    pack_weight(matrix, target)
    return target


def quantized(features, depth, bits, group, parts=1, dtype=torch.float16):
    """The weight, its scales, and the matrix that they stand for. The scales are powers of two."""
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (parts * features, depth), dtype=torch.int8)
    codes[0], codes[-1] = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1  # where a 16-bit sum would overflow
    scales = (2.0 ** torch.randint(-8, -6, (len(codes), -(-depth // group)))).to(dtype)
    scales[::3] *= -1
    matrix = codes * scales.double().repeat_interleave(group, 1)[:, :depth]
    return packed(to_words(codes, bits), parts), packed(scales, parts), matrix


SHAPES = [(1, 1, 32), (64, 64, 32), (75, 200, 64), (40, 1100, 128), (33, 96, 96)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("features", "depth", "group"), SHAPES)
def test_matmul_is_exact_on_short_fractions(features, depth, group, bits, dtype):
    weight, scales, matrix = quantized(features, depth, bits, group, parts=2, dtype=dtype)
    bias = torch.randn(2 * features)
    for rows in ROWS:
        x = (torch.randint(-8, 9, (rows, depth + 3)) / 8)[:, 3:]
        expected = (x.double() @ matrix.T).float() + bias
        assert torch.equal(
            find_kernel("fused_linear", "cpu")(x, weight, features, bias, scales, bits, group), expected
        )
    assert_matches(reference.quantized_linear(x, weight, scales, bias, features, bits, group), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("features", "depth", "group"), SHAPES)
def test_integer_matmul_equals_the_product_of_what_the_codes_stand_for(features, depth, group, bits):
    weight, scales, matrix = quantized(features, depth, bits, group, parts=2)
    for rows in ROWS:
        x = torch.randn(rows, depth) / depth
        x[0] = (-1) ** rows / depth  # every code is 127, or -127
        rounded = find_kernel("quantize_activations", "cpu")(x)
        assert torch.equal(rounded, reference.quantize_activations(x))
        expected = (from_scaled_int8(rounded).flatten(1)[:, :depth].double() @ matrix.T).float()
        apart = find_kernel("fused_linear", "cpu")(rounded, weight, features, None, scales, bits, group)
        assert_matches(apart, expected)
        fused = find_kernel("fused_linear", "cpu")(
            x, weight, features, None, scales, bits, group, quantize=True
        )
        assert torch.equal(fused, apart)
    assert_matches(reference.quantized_linear(rounded, weight, scales, None, features, bits, group), expected)


def test_rounding_is_within_half_a_step_and_keeps_zeros():
    x = torch.randn(5, 64) * torch.logspace(-20, 20, 5)[:, None]
    x[0, :32] = 0
    restored = from_scaled_int8(find_kernel("quantize_activations", "cpu")(x))
    blocks = x.view(5, 2, 32)
    assert ((restored - blocks).abs() <= blocks.abs().amax(-1, keepdim=True) / 253.9).all()


def test_rounding_hides_no_nan():
    x = torch.randn(32, 32).fill_diagonal_(torch.nan)
    assert from_scaled_int8(find_kernel("quantize_activations", "cpu")(x)).isnan().all()


@pytest.mark.parametrize("bits", [4, 8])
def test_rows_of_a_quantized_weight(bits):
    weight, scales, matrix = quantized(75, 100, bits, 64)
    features = torch.randperm(75)
    for rows in (reference.quantized_rows, find_kernel("quantized_rows", "cpu")):
        assert torch.equal(rows(weight, scales, features, 100, bits, 64), matrix[features].float())


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_experts(bits):
    def stack(*shape, parts):
        weights, scales, _ = zip(*(quantized(*shape, bits, 32, parts) for _ in range(4)), strict=True)
        return torch.stack(weights), torch.stack(scales) / 8

    weights = (*stack(40, 72, parts=2), *stack(72, 40, parts=1), 40, bits, 32)
    for rows in (1, 50):
        inputs = (torch.randn(rows, 72), torch.randn(rows, 4), *weights, 2, True, "silu")
        assert_matches(find_kernel("quantized_experts", "cpu")(*inputs), reference.quantized_experts(*inputs))


def any_weight(kind, features, depth, parts=2):
    if kind == "float":
        return {"weight": packed((torch.randn(parts * features, depth) / depth**0.5).half(), parts)}
    bits = 4 if "4" in kind else 8
    weight, scales, _ = quantized(features, depth, bits, 32, parts)
    return {"weight": weight, "scales": scales / 16, "bits": bits, "group": 32, "quantize": "rounded" in kind}


@pytest.mark.parametrize("kind", ["float", "int4", "int8"])
@pytest.mark.parametrize("picks", [1, 3], ids=["one input a token", "one input a pick"])
def test_routed_linear(kind, picks):
    experts = [any_weight(kind, 43, 70, parts=1) for _ in range(5)]
    stack = {
        name: torch.stack([e[name] for e in experts]) for name in ("weight", "scales") if name in experts[0]
    }
    stack |= {"features": 43} | {name: experts[0].get(name, 0) for name in ("bits", "group")}
    kernel = find_kernel("routed_linear", "cpu")
    # One expert is idle, and a token may pick another twice.
    x, ids = torch.randn(200, picks, 73)[..., 3:], torch.randint(1, 5, (3, 200)).T
    whole = kernel(x, ids, **stack)
    kernel_cases.assert_result_matches(whole, reference.routed_linear(x, ids, **stack))
    for threads, rows in [(1, 1), (2, 9)]:
        torch.set_num_threads(threads)
        assert torch.equal(kernel(x[-rows:], ids[-rows:], **stack), whole[-rows:])
    x[0], ids[0], whole[0] = torch.nan, torch.tensor([-1, 5, 2**62]), 0
    assert torch.equal(kernel(x, ids, **stack), whole)


@pytest.mark.parametrize("kind", ["float", "int4", "int8 rounded"])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_layer_norm_and_an_activation_without_a_gate(kind, activation):
    """The rows lie far from zero, where a variance from raw squares loses its digits."""
    layer = {"part_features": 43, "bias": torch.randn(43), **any_weight(kind, 43, 70, parts=1)}
    kernel, x = find_kernel("fused_linear", "cpu"), torch.randn(20, 70) + 30
    identity = {"weight": packed(torch.eye(70)), "part_features": 70}
    for gain, shift in itertools.product([None, torch.randn(70)], [None, torch.randn(70)]):
        norm = {"centered": True, "norm": gain, "norm_bias": shift, "eps": 0.1}
        normed, after = (
            kernel(x, **identity, **norm),
            {"activation": activation, "residual": torch.randn(20, 43)},
        )
        assert_matches(normed, reference.fused_linear(x, **identity, **norm))
        assert_matches(kernel(x, **layer, **norm, **after), reference.fused_linear(normed, **layer, **after))


@pytest.mark.parametrize("kind", ["float", "int4", "int8", "int4 rounded"])
@pytest.mark.parametrize("rows", [1, 7, 120])
def test_every_combination_of_fused_work(kind, rows):
    features, depth = 43, 70
    weight, x = any_weight(kind, features, depth), torch.randn(rows, depth)
    for norm, gate, add, some in itertools.product([False, True], repeat=4):
        options = {
            "bias": torch.randn(2 * features),
            "norm": torch.rand(depth) + 0.5 if norm else None,
            "eps": 0.1,
            "activation": "silu" if gate else "",
            "residual": torch.randn(rows, 99)[:, : features * (2 - gate)] if add else None,
            "needed": torch.rand(rows + 2) < 0.4 if some else None,
        }
        actual = find_kernel("fused_linear", "cpu")(x, part_features=features, **weight, **options)
        # The last bit of a norm could tip a rounding, so both sides start from the kernel's.
        rows_in = find_kernel("rms_norm", "cpu")(x, options["norm"], 0.1) if norm and "rounded" in kind else x
        options["norm"] = options["norm"] if rows_in is x else None
        assert_matches(actual, reference.fused_linear(rows_in, part_features=features, **weight, **options))


@pytest.mark.parametrize("kind", ["float", "int4", "int8", "int4 rounded", "int8 rounded"])
def test_a_row_depends_on_neither_batch_nor_threads_nor_tuning(kind):
    weight, x = any_weight(kind, 100, 1500), torch.randn(130, 1500)
    linear = find_kernel("fused_linear", "cpu")
    expected = linear(x, part_features=100, **weight)
    tunings = [
        Tuning(),
        Tuning(1, 0, 24, 128, 2, tile_rows=4, amx_rows=1),
        Tuning(2, 4096, 1024, 4096, 13, amx_rows=999),
    ]
    for (threads, rows), tuning in itertools.product([(1, 1), (2, 3), (3, 9), (2, 13), (5, 100)], tunings):
        torch.set_num_threads(threads)
        assert torch.equal(linear(x[-rows:], part_features=100, **weight, tuning=tuning), expected[-rows:])


@pytest.mark.parametrize("kind", ["int4", "int4 rounded"])
@pytest.mark.parametrize("rows", [1, 7, 120])
def test_each_part_reads_its_own_scaled_rows(kind, rows):
    inputs = {
        "x": torch.randn(rows, 70),
        "part_features": 75,
        "bias": torch.randn(150),
        **any_weight(kind, 75, 70),
    }
    factors = torch.rand(2, 70) + 0.1
    actual = find_kernel("fused_linear", "cpu")(**inputs, input_scales=factors)
    assert_matches(actual, reference.fused_linear(**inputs, input_scales=factors))
    second = reference.fused_linear(**{**inputs, "x": inputs["x"] * factors[1]})
    assert_matches(actual[:, 75:], second[:, 75:])


def test_a_weight_of_another_form_is_refused():
    weight, scales, _ = quantized(8, 64, 4, 32)
    linear = find_kernel("fused_linear", "cpu")
    for depth, bits, group in [(96, 4, 32), (64, 8, 32), (64, 4, 64), (64, 4, 0), (64, 4, 33)]:
        with pytest.raises(ValueError, match=f"not packed for {depth} inputs"):
            linear(torch.randn(2, depth), weight, 8, None, scales, bits, group)


INT8_CACHE = Target("cpu", cache_dtype=torch.int8, heads_first=True)


@pytest.mark.parametrize("case", ATTENTION_CASES + IMPORTED_ATTENTION_CASES, ids=str)
def test_attention_over_an_int8_cache(case):
    (query, keys, values, *metadata), options = kernel_cases.attention_case_inputs(
        Target("cpu"), **case.arguments
    )
    # The unused slots get NaN for a scale.
    inputs = (query, *INT8_CACHE.caches(to_scaled_int8(keys), to_scaled_int8(values)), *metadata)
    out = kernel_cases.run_attention(find_kernel("paged_attention", "cpu"), inputs, **options)
    kernel_cases.assert_attention_matches(out, inputs, **options)


@pytest.mark.parametrize(("head_size", "value_size", "block_size"), [(64, 64, 16), (24, 24, 5), (48, 20, 16)])
def test_writing_an_int8_cache(head_size, value_size, block_size):
    _, key, value = kernel_cases.merged_projection(INT8_CACHE, 11, 2, 3, head_size, value_size)
    actual, expected, slots = kernel_cases.cache_write_inputs(
        INT8_CACHE, 11, 3, head_size + 4, block_size, value_size + 4
    )
    find_kernel("write_kv_cache", "cpu")(key, value, *actual, slots)
    reference.write_kv_cache(key, value, *expected, slots)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    stored = from_scaled_int8(actual[0][slots[0] // block_size, slots[0] % block_size])
    torch.testing.assert_close(stored, key[0], rtol=0, atol=key[0].abs().max() / 253)


def encoded(kind, keys, values):
    like = torch.empty(2 * keys.shape[-1] + 4, dtype=torch.uint8 if kind == "fp8" else torch.int8)
    return to_cache(keys, values, like)


@pytest.mark.parametrize("kind", ["fp8", "double int8"])
@pytest.mark.parametrize("case", (ATTENTION_CASES + IMPORTED_ATTENTION_CASES)[::3], ids=str)
def test_attention_over_the_other_8_bit_caches(case, kind):
    (query, keys, values, *metadata), options = kernel_cases.attention_case_inputs(
        Target("cpu"), **case.arguments
    )
    stored = encoded(kind, keys, values)
    inputs = (query, *Target("cpu", cache_dtype=stored[0].dtype, heads_first=True).caches(*stored), *metadata)
    out = kernel_cases.run_attention(find_kernel("paged_attention", "cpu"), inputs, **options)
    kernel_cases.assert_attention_matches(out, inputs, **options)


@pytest.mark.parametrize("kind", ["fp8", "double int8"])
def test_writing_the_other_8_bit_caches(kind):
    key, value = torch.randn(2, 16, 3, 20) * torch.logspace(-6, 0, 20)
    expected = encoded(kind, key, value)
    target = Target("cpu", cache_dtype=expected[0].dtype, heads_first=True)
    caches = target.caches(*(torch.zeros_like(each[None]) for each in expected))
    find_kernel("write_kv_cache", "cpu")(key, value, *caches, torch.arange(16))
    assert torch.equal(caches[1][0], expected[1])
    if kind == "fp8":
        assert torch.equal(caches[0][0], expected[0])
    else:
        assert (
            (from_cache(*caches, 20)[0][0] - key).abs() <= key.abs().amax(-1, keepdim=True) / 60_000
        ).all()
