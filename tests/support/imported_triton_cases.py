"""What imported models need of the Triton kernels: the shared cases, and those with layouts of their own."""

import torch

from compilation.ops import reference
from compilation.ops.quantized import to_scaled_int8
from tests.support import kernel_cases
from tests.support.kernel_cases import (
    MIXED,
    assert_attention_matches,
    assert_result_matches,
    attention,
    attention_case_inputs,
    case,
    decode,
    run_attention,
)
from tests.support.quantized_triton_cases import check_cache_write, check_quantized_experts, random_weight

EXPERTS, FEATURES, DEPTH = 5, 70, 72


def routed_inputs(target, tokens, rows, bits=0):
    """Three choices a token, which may repeat an expert. Both x and the ids are strided views."""
    x = target.randn(tokens, rows + 1, DEPTH + 16)[:, 1:, 16:]
    ids = torch.randint(EXPERTS, (tokens, 4)).to(target.device)[:, 1:]
    if not bits:
        return x, ids, target.randn(EXPERTS, FEATURES, DEPTH) * DEPTH**-0.5, FEATURES
    matrices = [random_weight(target, 1, FEATURES, DEPTH, bits, 32) for _ in range(EXPERTS)]
    weight, scales = map(torch.stack, zip(*matrices, strict=True))
    return x, ids, weight, FEATURES, scales, bits, 32


def check_routed_linear(target, tokens, one_expert=False, **shape):
    """Two padding rows of garbage come first."""
    x, ids, *stack = routed_inputs(target, tokens + 2, **shape)
    if one_expert:
        ids.fill_(EXPERTS - 1)
    x[:2], ids[:2] = torch.nan, target.tensor([[-1, EXPERTS, 2**31], [-(2**63), 2**63 - 1, 2**40]], ids.dtype)
    actual = target.kernel("routed_linear")(x, ids, *stack)
    assert_result_matches(actual[2:], reference.routed_linear(x[2:], ids[2:], *stack))


def check_top_k(target):
    """Any index may win a tie. A padding row of NaN still gets different indices that exist."""
    x = (target.randn(7, 3, 5) * 2).round().permute(2, 1, 0)
    x[0] = torch.nan
    values, indices = target.kernel("top_k")(x, 4)
    assert values.is_contiguous() and indices.is_contiguous()
    expected = reference.top_k(x, 4)[0]
    torch.testing.assert_close(
        (values, x.gather(2, indices)), (expected,) * 2, rtol=0, atol=0, equal_nan=True
    )
    assert indices.sort().values.diff().all()


def check_attention(target, int8=False, **arguments):
    """One head's sink is minus infinity. Unused int8 slots keep their NaN, as a scale."""
    (query, *caches, tables, starts, lengths), options = attention_case_inputs(
        target, sinks=True, **arguments
    )
    options["sinks"][1] = -torch.inf
    inputs = query, *(map(to_scaled_int8, caches) if int8 else caches), tables, starts, lengths
    out = run_attention(target.kernel("paged_attention"), inputs, **options)
    assert_attention_matches(out, inputs, **options)


# Triton has no softcap, and its top_k breaks ties in another way.
IMPORTED_CASES = [
    *(each for each in kernel_cases.IMPORTED_CASES if each.op not in ("softcap", "top_k")),
    case(check_top_k, "ties_and_nan"),
    case(check_routed_linear, "row_for_each_token", tokens=3, rows=1),
    case(check_routed_linear, "row_for_each_choice", tokens=50, rows=3),
    case(check_routed_linear, "one_expert", tokens=50, rows=1, one_expert=True),
    case(check_routed_linear, "int4", tokens=2, rows=3, bits=4),
    case(check_routed_linear, "int8_many", tokens=50, rows=1, bits=8),
    case(check_quantized_experts, "gelu", tokens=1, bits=4, group=32, activation="gelu"),
    case(check_attention, "int8", sequences=MIXED, int8=True, head_size=48, value_size=20, slopes=True),
    case(check_attention, "int8_decode", sequences=decode(700), int8=True, value_size=40, chunk=400),
    case(check_attention, "chunks_across_splits", sequences=[(8, 404)], kv_heads=1, chunk=200),
    attention("chunk_1", MIXED, chunk=1, kv_heads=1),
    attention("head_512", MIXED, kv_heads=1, head_size=512),
    attention("head_512_decode", decode(3, 150), kv_heads=1, head_size=512),
    case(kernel_cases.check_rope_and_cache, "head_512", tokens=4, heads=3, kv_heads=1, head_size=512),
    *(
        case(
            check_cache_write,
            f"int8_values_{size}",
            cache_dtype=torch.int8,
            rotate=rotate,
            head_size=24,
            value_size=size,
        )
        for size, rotate in [(12, False), (44, True), (16, True), (40, False)]
    ),
]
