"""The CUDA kernels on a real device: what no interpreter or stand-in can show."""

import importlib
from dataclasses import replace

import pytest
import torch

from compilation.ops import reference
from tests.gpu.device import HALF
from tests.support.imported_triton_cases import IMPORTED_CASES, routed_inputs
from tests.support.kernel_cases import (
    ATTENTION_CASES,
    CASES,
    EPS,
    MIXED,
    POINTWISE_CASES,
    Target,
    assert_attention_matches,
    assert_matches,
    attention_inputs,
    check_paged_attention,
    decode,
    merged_projection,
    rotary_inputs,
    run_attention,
)
from tests.support.triton_linear_cases import LINEAR_CASES, check_fused_linear

pytestmark = pytest.mark.gpu

LLAMA_8B = {"heads": 32, "kv_heads": 8, "head_size": 128}
# Each attention shape takes over a second to compile, so only bf16 runs them all.
EVERY_TYPE = ("decode", "prefill", "mixed", "group_7", "head_80", "head_256", "window_chunk", "softcap")
EVERY_TYPE += ("everything", "head_512", "gelu", "row_for_each")
SHORT_LIST = POINTWISE_CASES + [case for case in CASES + IMPORTED_CASES if case.name.startswith(EVERY_TYPE)]
SHORT_LIST += [case for case in LINEAR_CASES if case.name.startswith("norm_")]
SLOPE_CASES = [case for case in IMPORTED_CASES if case.name.startswith("slopes")]


def load_target(backend):
    if backend == "triton":
        return HALF
    pytest.importorskip("flash_attn")
    importlib.import_module("model_executor.attention.flash")
    return Target(backend, "cuda", torch.bfloat16, block_size=256)


@pytest.mark.parametrize("case", CASES + IMPORTED_CASES + LINEAR_CASES, ids=str)
def test_triton_in_bf16(case):
    case.check(load_target("triton"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", SHORT_LIST, ids=str)
def test_triton_in_other_types(case, dtype):
    case.check(replace(load_target("triton"), dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", ATTENTION_CASES + SLOPE_CASES, ids=str)
def test_flash_attn(case, dtype):
    case.check(replace(load_target("flash_attn"), dtype=dtype))


@pytest.mark.parametrize("backend", ["triton", "flash_attn"])
@pytest.mark.parametrize(
    "sequences",
    [decode(20000), decode(*range(1, 900, 3)), [(1500, 2000), *decode(5000, 1, 77)]],
    ids=["long_decode", "wide_decode", "mixed"],
)
def test_attention_at_the_size_of_a_model(backend, sequences):
    check_paged_attention(load_target(backend), sequences, **LLAMA_8B)


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_matmul_at_the_size_of_a_model(tokens):
    check_fused_linear(HALF, tokens=tokens, features=4096, depth=14336, residual=True)
    check_fused_linear(
        HALF, tokens=tokens, features=14336, depth=4096, parts=2, norm="rms", activation="silu"
    )


EMPTY = (0, 0)
DECODE_STEPS = [decode(1, 1, 1, 1), decode(2000, 17, 0, 0), decode(5, 300, 1025, 64)]
MIXED_STEPS = [decode(1, 1, 1, 1), [(3, 900), (1, 40), EMPTY, EMPTY], [(2, 2), EMPTY, EMPTY, EMPTY]]
LARGE_MIXED_STEPS = [
    [(96, 96), EMPTY, EMPTY, EMPTY],
    [(1, 2000), (70, 300), (5, 5), EMPTY],
    decode(9, 8, 7, 6),
]


@pytest.mark.parametrize("variant", ["plain", "window", "imported"])
@pytest.mark.parametrize(
    ("backend", "steps"),
    [
        pytest.param("triton", DECODE_STEPS, id="triton-decode"),
        pytest.param("triton", MIXED_STEPS, id="triton-mixed"),
        pytest.param("triton", LARGE_MIXED_STEPS, id="triton-large_mixed"),
        pytest.param("flash_attn", DECODE_STEPS, id="flash_attn-decode"),
    ],
)
def test_captured_attention_follows_the_lengths_at_replay(backend, steps, variant):
    target = load_target(backend)
    options = {"window": 100} if variant == "window" else {}
    if variant == "imported":
        options["slopes"] = torch.rand(LLAMA_8B["heads"], device="cuda") / 16
        if backend == "triton":
            options |= {"chunk": 700, "sinks": torch.randn(LLAMA_8B["heads"], device="cuda")}
    kernel = target.kernel("paged_attention")
    rows = [sum(count for count, _ in step) for step in steps]
    batches = [
        attention_inputs(target, step, padding_rows=max(rows) - count, max_len=2048, **LLAMA_8B)
        for step, count in zip(steps, rows, strict=True)
    ]
    # The batches differ only in how many blocks their caches have.
    static = [torch.empty_like(max(tensors, key=len)) for tensors in zip(*batches, strict=True)]

    def stage(batch):
        for buffer, tensor in zip(static, batch, strict=True):
            buffer[: len(tensor)] = tensor

    stage(batches[0])
    run_attention(kernel, static, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run_attention(kernel, static, **options)
    for batch in reversed(batches):
        stage(batch)
        graph.replay()
        assert_attention_matches(out, batch, **options)


def test_captured_cache_write_follows_the_positions_and_slots_at_replay():
    target = load_target("triton")
    kernel = target.kernel("rope_and_cache")
    positions, cos_sin = rotary_inputs(target, 3, 128)
    inputs = (*merged_projection(target, 3, **LLAMA_8B), positions, cos_sin)
    contents = torch.randn(2, 4, 16, 8, 128)
    actual, expected = target.caches(*contents), target.caches(*contents)
    slots = target.tensor([-1, -1, -1], torch.int64)

    kernel(*inputs, *actual, slots, None, None, EPS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        query = kernel(*inputs, *actual, slots, None, None, EPS)
    positions.copy_(torch.tensor([150, 7, 0]))
    slots.copy_(torch.tensor([40, 5, -1]))
    graph.replay()
    assert_matches(query, reference.rope_and_cache(*inputs, *expected, slots, None, None, EPS))
    for cache, expected_cache in zip(actual, expected, strict=True):
        assert_matches(cache, expected_cache)


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("tokens", [1, 700])
def test_captured_experts_follow_the_router_at_replay(tokens, bits):
    target = load_target("triton")
    x, _, *stack = routed_inputs(target, tokens, rows=1, bits=bits)
    scores = torch.randn(tokens, len(stack[0]), device="cuda")

    def run():
        return target.kernel("routed_linear")(x, target.kernel("top_k")(scores, 3)[1], *stack)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    for _ in range(2):
        x.normal_()
        scores.normal_()
        graph.replay()
        assert_matches(out, reference.routed_linear(x, reference.top_k(scores, 3)[1], *stack))


@pytest.fixture
def huge_caches():
    """Makes caches whose copy of the given ones starts at element 2^31. Returns its first block too."""
    if torch.cuda.mem_get_info()[0] < 9 * 2**30:
        pytest.skip("needs 9 GiB of free GPU memory")

    def make(*caches):
        first_block = 2**31 // caches[0][0].numel()
        huge = [cache.new_zeros(first_block + len(cache), *cache.shape[1:]) for cache in caches]
        for far, near in zip(huge, caches, strict=True):
            far[first_block:] = near
        return huge, first_block

    yield make
    torch.cuda.empty_cache()


@pytest.mark.parametrize("backend", ["triton", "flash_attn"])
@pytest.mark.parametrize("sequences", [decode(700, 3), MIXED], ids=["decode", "mixed"])
def test_attention_reads_a_cache_past_32_bits(huge_caches, backend, sequences):
    target = load_target(backend)
    query, keys, values, tables, *lengths = inputs = attention_inputs(target, sequences, **LLAMA_8B)
    caches, first_block = huge_caches(keys, values)
    out = run_attention(target.kernel("paged_attention"), (query, *caches, tables + first_block, *lengths))
    assert_attention_matches(out, inputs)


@pytest.mark.parametrize("op", ["write_kv_cache", "rope_and_cache"])
def test_write_reaches_a_cache_past_32_bits(huge_caches, op):
    target = load_target("triton")
    query, key, value = merged_projection(target, 3, **LLAMA_8B)
    expected = target.caches(*torch.randn(2, 4, 16, 8, 128))
    caches, first_block = huge_caches(*expected)
    slots = target.tensor([0, 63, 21], torch.int64)
    before, after = (key, value), ()
    if op == "rope_and_cache":
        before, after = (query, key, value, *rotary_inputs(target, 3, 128)), (None, None, EPS)
    target.kernel(op)(*before, *caches, slots + first_block * 16, *after)
    getattr(reference, op)(*before, *expected, slots, *after)
    for cache, expected_cache in zip(caches, expected, strict=True):
        assert_matches(cache[first_block:], expected_cache)
