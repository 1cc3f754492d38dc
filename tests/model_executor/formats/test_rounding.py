import pytest
import torch

from compilation.ops.packing import packed_shape, unpack_weight, write_rows
from compilation.ops.quantized import from_words, scaled, to_words
from model_executor.formats.rounding import input_scales, quantize
from tests.support.codings import CODINGS
from tests.support.kernel_cases import pack_weight


def restored(matrix, bits, group):
    result = quantize(matrix, bits, group, torch.float16)
    assert -(2 ** (bits - 1)) <= int(result.codes.min()) <= int(result.codes.max()) < 2 ** (bits - 1)
    return scaled(result.codes, result.scales, matrix.shape[1], group)


@pytest.fixture
def matrix():
    torch.manual_seed(0)
    return (torch.randn(1500, 200) * torch.rand(1500, 1).clamp(min=0.05)).bfloat16()


def test_int8_is_within_half_a_step_also_in_a_short_last_group(matrix):
    error = (restored(matrix, 8, 128) - matrix).abs()
    for columns in (slice(128), slice(128, None)):
        assert (error[:, columns] <= matrix[:, columns].abs().amax(1, keepdim=True).float() / 253).all()


def test_int4_errs_less_than_rounding_to_the_largest_weight(matrix):
    groups = matrix[:, :192].float().reshape(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / step).round().clamp(-8, 7) * step - groups).square().sum()
    assert (restored(matrix, 4, 32) - matrix)[:, :192].square().sum() < 0.93 * plain


def test_input_scales_save_small_weights_that_meet_large_activations(matrix):
    sizes = torch.ones(200)
    sizes[::50], sizes[7] = 0.05, 0
    weights, x = matrix * sizes, torch.randn(64, 200) / sizes.clamp(min=0.05)
    factors = input_scales(weights)
    plain, balanced = restored(weights, 4, 32), restored(weights / factors, 4, 32) * factors
    assert (x @ (balanced - weights).T).norm() < 0.5 * (x @ (plain - weights).T).norm()
    assert torch.equal(input_scales(torch.zeros(3, 4)), torch.ones(4))


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zeros(bits):
    assert torch.equal(restored(torch.zeros(3, 40), bits, 32), torch.zeros(3, 40))


@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
def test_rounding_to_any_coding_errs_as_its_bits_allow(matrix, coding):
    group = 16 if coding.scaling == "nested_halves" else 32
    result = quantize(matrix, coding.number, group, coding.scale_dtypes[0])
    limit = {"e4m3": 0.03, "e2m1": 0.13}.get(
        coding.levels, 1.45 / 2**coding.bits if coding.bits < 8 else 0.007
    )
    assert (result.dequantized() - matrix).norm() < limit * matrix.float().norm()
    assert not quantize(torch.zeros(2, 40), coding.number, group, coding.scale_dtypes[0]).dequantized().any()


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_words_keep_every_code(bits):
    codes = torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)).repeat(5).to(torch.int8)
    codes = codes[torch.randperm(len(codes))].view(2, -1)
    unpacked = from_words(to_words(codes, bits), bits)
    assert torch.equal(unpacked[:, : codes.shape[1]], codes) and not unpacked[:, codes.shape[1] :].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("first", "end"), [(0, 3), (5, 70), (16, 48), (40, 86), (85, 86)])
def test_writing_some_rows_leaves_the_others(dtype, first, end):
    old, new = torch.randn(2, 86, 9).to(dtype)
    packed = torch.empty(packed_shape(2, 43, 9, 16), dtype=dtype)
    pack_weight(old, packed)
    write_rows(new[first:end], packed, first, 43)
    assert torch.equal(unpack_weight(packed, 43), torch.cat([old[:first], new[first:end], old[end:]]))
