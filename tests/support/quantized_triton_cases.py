"""Quantized weights and caches of other types, on which the Triton kernels must equal their references."""

import torch

from compilation.ops import reference
from compilation.ops.packing import packed_shape
from compilation.ops.quantized import (
    SCALE_BYTES,
    from_scaled_fp8,
    from_scaled_int8,
    to_scaled_fp8,
    to_scaled_int8,
    to_words,
)
from tests.support.codings import CODINGS, packed_codes, random_codes
from tests.support.kernel_cases import (
    DECODE,
    EPS,
    MIXED,
    TOLERANCES,
    assert_attention_matches,
    assert_result_matches,
    attention_inputs,
    case,
    merged_projection,
    norm_weight,
    pack_weight,
    rotary_inputs,
    run_attention,
)

PANEL_WIDTH = 32


def random_weight(target, parts, features, depth, bits, group, scale_dtype=torch.float16):
    """Packed words and scales. Every code occurs, the lowest too, and scales have either sign."""
    limit = 2 ** (bits - 1)
    codes = torch.randint(-limit, limit, (parts * features, depth), dtype=torch.int8)
    scales = torch.randn(parts * features, -(-depth // group)) / (limit * depth**0.5)
    tensors = []
    for matrix in to_words(codes, bits), scales.to(scale_dtype):
        packed = matrix.new_empty(packed_shape(parts, features, matrix.shape[1], PANEL_WIDTH))
        pack_weight(matrix, packed)
        tensors.append(packed.to(target.device))
    return tensors


def linear_inputs(target, tokens, features, depth, bits, group, parts=1, bias=False, int8=False, **scales):
    x = target.randn(tokens, depth + 16)[:, 16:]
    return (
        reference.quantize_activations(x) if int8 else x,
        *random_weight(target, parts, features, depth, bits, group, **scales),
        target.randn(parts * features) if bias else None,
        features,
        bits,
        group,
    )


def check_quantized_linear(target, balanced=False, **shape):
    inputs = linear_inputs(target, **shape)
    if balanced:
        inputs = (*inputs, (torch.rand(shape["parts"], shape["depth"]) + 0.1).to(target.device))
    assert_result_matches(target.kernel("quantized_linear")(*inputs), reference.quantized_linear(*inputs))


def check_coding(target, key, tokens=3, fp8_rows=False):
    coding = CODINGS[key]._replace(fp8_rows=fp8_rows)
    matrix = random_codes(coding._replace(fp8_rows=False), 40, 300, 128 if fp8_rows else None)
    stored = packed_codes(matrix, PANEL_WIDTH)
    weight = [stored[key].to(target.device) for key in ("weight", "scales")]
    x = target.randn(tokens, 300)
    if fp8_rows:
        x[:, ::128] = 8  # The scales are then exact, so both sides round a tie alike.
    for rows in [x] if coding.levels == "e4m3" else [x, reference.quantize_activations(x)]:
        inputs = rows, *weight, None, 40, coding.number, matrix.group
        assert_result_matches(target.kernel("quantized_linear")(*inputs), reference.quantized_linear(*inputs))
    ids = target.tensor([0, 39, 1], torch.int64)
    actual = target.kernel("quantized_rows")(*weight, ids, 300, matrix.bits, matrix.group)
    torch.testing.assert_close(actual.cpu(), matrix.dequantized()[ids.cpu()], rtol=0, atol=1e-7)


def check_quantized_rows(target, depth, bits, group):
    ids = target.tensor([0, 69, 31, 32, 31], torch.int64)
    inputs = *random_weight(target, 1, 70, depth, bits, group), ids, depth, bits, group
    actual = target.kernel("quantized_rows")(*inputs)
    torch.testing.assert_close(actual, reference.quantized_rows(*inputs), rtol=0, atol=0)


def experts_inputs(target, tokens, bits, group, activation="silu", hidden=72, inner=106, experts=5):
    def stack(*shape):
        weights = [random_weight(target, *shape, bits, group) for _ in range(experts)]
        return map(torch.stack, zip(*weights, strict=True))

    rows = target.randn(tokens, hidden), target.randn(tokens, experts)
    return *rows, *stack(2, inner, hidden), *stack(1, hidden, inner), inner, bits, group, 2, True, activation


def check_quantized_experts(target, **shape):
    inputs = experts_inputs(target, **shape)
    assert_result_matches(target.kernel("quantized_experts")(*inputs), reference.quantized_experts(*inputs))


def assert_rounded(stored, exact, slack=1e-5):
    """The reference's scale and the nearest code; a tie may go either way. `slack` is `exact`'s own error."""
    largest = exact.float().abs().amax(-1, keepdim=True)
    scales = stored[..., -SCALE_BYTES:].contiguous().view(torch.float32)
    torch.testing.assert_close(scales, largest / 127, rtol=slack, atol=0)
    assert ((from_scaled_int8(stored) - exact).abs() <= scales / 2 + slack * largest).all()


def check_quantize_activations(target, tokens, depth):
    x = target.randn(tokens, depth + 16)[:, 16:]
    x[0, :32] = 0
    actual = target.kernel("quantize_activations")(x)
    assert actual.shape == reference.quantize_activations(x).shape
    assert_rounded(actual, torch.nn.functional.pad(x, (0, -depth % 32)).unflatten(1, (-1, 32)))


def check_cache_write(target, cache_dtype, rotate, head_size, value_size=None):
    query, key, value = merged_projection(target, 5, 6, 3, head_size, value_size)
    sizes = [x.shape[2] + SCALE_BYTES * (cache_dtype.itemsize == 1) for x in (key, value)]
    caches = [torch.ones(3, 4, 3, size, dtype=cache_dtype, device=target.device) for size in sizes]
    slots = target.tensor([7, 1, -1, 10, 4], torch.int64)
    if rotate:
        rotary, norm = rotary_inputs(target, 5, head_size // 2), norm_weight(target, head_size)
        target.kernel("rope_and_cache")(query, key, value, *rotary, *caches, slots, norm, norm, EPS)
        key = reference.rotary_embedding(reference.rms_norm(key, norm, EPS), *rotary)
    else:
        target.kernel("write_kv_cache")(key, value, *caches, slots)
    for cache, written in zip(caches, (key, value), strict=True):
        real, by_slot = slots >= 0, cache.flatten(0, 1)
        actual, expected = by_slot[slots[real]], written[real]
        if cache_dtype == torch.int8:
            assert_rounded(actual, expected, TOLERANCES[target.dtype] if rotate else 1e-5)
        elif cache_dtype == torch.uint8:
            # Half a step of E4M3 is at most a sixteenth of the value.
            slack = float(expected.abs().max()) * (TOLERANCES[target.dtype] if rotate else 1e-5)
            torch.testing.assert_close(from_scaled_fp8(actual), expected.float(), rtol=1 / 16, atol=slack)
        else:
            tolerance = max(TOLERANCES[target.dtype], TOLERANCES[cache_dtype])
            torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)
        by_slot[slots[real]] = 1
        assert (cache == 1).all()


def check_cache_read(target, cache_dtype, sequences, window=0, softcap=0.0, **shape):
    query, *caches, tables, starts, lengths = attention_inputs(target, sequences, **shape)
    # Unused slots keep their NaN, in int8 as a scale.
    encode = {torch.int8: to_scaled_int8, torch.uint8: to_scaled_fp8}.get(
        cache_dtype, lambda x: x.to(cache_dtype)
    )
    caches = [encode(cache) for cache in caches]
    inputs = query, *caches, tables, starts, lengths
    out = run_attention(target.kernel("paged_attention"), inputs, window, softcap)
    assert_attention_matches(out, inputs, window, softcap)


def linear(name, tokens, features, depth, bits, group, **options):
    shape = {"tokens": tokens, "features": features, "depth": depth, "bits": bits, "group": group}
    return case(check_quantized_linear, f"int{bits}_{name}", **shape, **options)


WEIGHT_CASES = [
    linear("balanced", 3, 40, 200, 4, 32, parts=3, bias=True, balanced=True),
    *(
        each
        for bits in (4, 8)
        for each in (
            linear("one_row_in_splits", 1, 40, 1100, bits, 32, bias=True),
            linear("odd_parts", 19, 53, 106, bits, 64, parts=2, bias=True),
            linear("many_rows", 130, 130, 200, bits, 96),
            linear("one_group", 3, 33, 300, bits, 320, scale_dtype=torch.float32),
            linear("int8_input", 2, 40, 330, bits, 128, parts=2, bias=True, int8=True),
            linear("many_int8_inputs", 70, 70, 72, bits, 32, int8=True),
            case(check_quantized_rows, f"int{bits}", depth=1100, bits=bits, group=96),
        )
    ),
    case(check_quantized_experts, "int4_one_token", tokens=1, bits=4, group=32),
    case(
        check_quantized_experts, "int8_many", tokens=50, bits=8, group=128, activation="gelu_tanh", experts=3
    ),
    case(check_quantize_activations, "odd_depth", tokens=3, depth=1100),
]

CODING_CASES = [case(check_coding, name, key=name) for name in CODINGS]
# They take sm_89 or later.
FP8_CASES = [
    case(check_coding, f"fp8_rows_{tokens}", key="8-e4m3-plain", tokens=tokens, fp8_rows=True)
    for tokens in (2, 70)
]

CACHE_CASES = [
    each
    for name in ("int8", "uint8", "float32", "float16", "bfloat16")
    for dtype in [getattr(torch, name)]
    for each in (
        case(check_cache_write, name, cache_dtype=dtype, rotate=False, head_size=24),
        case(check_cache_write, f"{name}_rotated", cache_dtype=dtype, rotate=True, head_size=64),
        case(
            check_cache_read, f"{name}_decode", cache_dtype=dtype, sequences=DECODE, kv_heads=1, softcap=9.0
        ),
    )
] + [
    case(check_cache_read, "int8_mixed", cache_dtype=torch.int8, sequences=MIXED, head_size=24, window=20),
    case(check_cache_read, "float32_mixed", cache_dtype=torch.float32, sequences=MIXED[:2], head_size=256),
]
