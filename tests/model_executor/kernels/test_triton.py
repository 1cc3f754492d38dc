"""The Triton kernels under the interpreter. Its bf16 arithmetic is wrong, so tests/gpu covers that type."""

import pytest
import torch

from compilation.ops import reference
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import start
from tests.support.imported_triton_cases import IMPORTED_CASES
from tests.support.kernel_cases import (
    CASES,
    MIXED,
    POINTWISE_CASES,
    SWEEP_CASES,
    Target,
    assert_attention_matches,
    assert_matches,
    attention_inputs,
    check_paged_attention,
    decode,
    run_attention,
)
from tests.support.marks import slow
from tests.support.quantized_triton_cases import (
    CACHE_CASES,
    CODING_CASES,
    FP8_CASES,
    WEIGHT_CASES,
    check_cache_write,
    check_quantized_linear,
)
from tests.support.triton_linear_cases import LINEAR_CASES

triton = pytest.importorskip("triton")

from model_executor.kernels.triton import attention, quantized  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="Triton's interpreter is off"),
    # NumPy warns about the infinities and NaN that a GPU handles quietly.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]

FP16, FP32 = Target("triton", dtype=torch.float16), Target("triton")


@pytest.fixture(autouse=True)
def nan_in_new_tensors():
    """In this mode torch fills what it allocates with NaN, which exposes a read of unwritten scratch."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("target", [FP16, slow(FP32)], ids=["fp16", "fp32"])
@pytest.mark.parametrize("case", CASES + LINEAR_CASES, ids=str)
def test_kernel_equals_reference(case, target):
    case.check(target)


@pytest.mark.parametrize("target", [FP16, slow(FP32)], ids=["fp16", "fp32"])
@pytest.mark.parametrize("case", WEIGHT_CASES + CODING_CASES + FP8_CASES + CACHE_CASES, ids=str)
def test_quantized_kernel_equals_reference(case, target):
    case.check(target)


QUICK_IMPORTED_CASES = {
    "attention-int8_decode",
    "gated_activation-gelu",
    "paged_attention-everything",
    "rope_and_cache-everything",
    "routed_linear-int4",
    "routed_linear-row_for_each_token",
    "top_k-ties_and_nan",
}


@pytest.mark.parametrize("target", [FP32, pytest.param(FP16, marks=pytest.mark.slow)], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if str(case) in QUICK_IMPORTED_CASES else pytest.mark.slow)
        for case in IMPORTED_CASES
    ],
    ids=str,
)
def test_kernel_of_imported_models_equals_reference(case, target):
    case.check(target)


def test_quantized_linear_with_the_splits_of_a_large_gpu(monkeypatch):
    monkeypatch.setattr(quantized, "count_processors", lambda device: 132)
    check_quantized_linear(FP16, tokens=2, features=40, depth=4000, bits=4, group=128, bias=True)


@pytest.mark.slow
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_quantized_engine_on_triton_follows_the_reference(tmp_path, model_type, activations):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    shape = experts if model_type == "qwen3_moe" else {"tie_word_embeddings": True}
    model = save_tiny(tmp_path, model_type, num_hidden_layers=1, **shape)
    options = {"quantization": "int4", "quantize_activations": activations, "kv_cache_dtype": "int8"}
    logprobs = []
    for backend in ("reference", "triton"):
        backends = {"kernel_backend": backend, "attention_backend": backend}
        with start(model, optimization_level=0, num_gpu_blocks_override=32, **backends, **options) as llm:
            logprobs.append([oracle.generate(llm, oracle.random_prompts([9]), 2)[0].logprobs])
    assert oracle.mean_kl(*logprobs) < oracle.KL_TOLERANCE


@pytest.mark.parametrize(("head_size", "value_size"), [(10, 12), (12, 10)])
def test_an_int8_cache_with_misaligned_scales_is_refused(head_size, value_size):
    with pytest.raises(ValueError, match="head size that 4 divides"):
        check_cache_write(FP16, torch.int8, rotate=False, head_size=head_size, value_size=value_size)


@pytest.mark.slow
@pytest.mark.parametrize("target", [FP16, FP32], ids=["fp16", "fp32"])
@pytest.mark.parametrize("case", SWEEP_CASES, ids=str)
def test_kernel_equals_reference_in_the_sweep(case, target):
    case.check(target)


@pytest.mark.parametrize("case", [case for case in POINTWISE_CASES if case.op == "write_kv_cache"], ids=str)
def test_write_to_a_narrower_cache(case):
    case.check(Target("triton", cache_dtype=torch.float16))


@pytest.mark.parametrize(
    ("sequences", "window"),
    [
        ([(1, 300), (3, 200), (1, 70)], 0),
        slow(decode(2100), 0),
        (decode(700, 0, 3), 200),
        slow([(1, 300), (70, 200)], 0),
        slow([(70, 400)], 100),
    ],
)
def test_attention_with_the_splits_of_a_large_gpu(monkeypatch, sequences, window):
    monkeypatch.setattr(attention, "count_processors", lambda device: 132)
    check_paged_attention(FP16, sequences, window, heads=3, kv_heads=1)


def test_attention_finds_sequences_past_the_first_search_step():
    check_paged_attention(FP16, [(1, 5), *[(0, 0)] * 256, (2, 9), (1, 3)], heads=16, kv_heads=1)


@pytest.mark.parametrize("rows", [1, 30])
def test_attention_reads_nothing_before_the_window(rows):
    length, window, block_size = 400, 51, 16
    inputs = attention_inputs(FP16, [(rows, length)], block_size=block_size)
    expected = run_attention(attention.paged_attention, inputs, window)
    assert_attention_matches(expected, inputs, window)
    block_tables = inputs[3]
    block_tables[0, : (length - rows - window + 1) // block_size] = 0  # a block of NaN
    assert_matches(run_attention(attention.paged_attention, inputs, window), expected)


def test_attention_reads_nothing_before_the_chunk():
    inputs = attention_inputs(FP16, [(3, 400)], block_size=16)
    expected = run_attention(reference.paged_attention, inputs, chunk=96)
    inputs[3][0, : 4 * 96 // 16] = 0  # a block of NaN
    assert_matches(run_attention(attention.paged_attention, inputs, chunk=96), expected)


@pytest.mark.parametrize("option", [{"window": 51}, {"chunk": 96}], ids=["window", "chunk"])
def test_a_mixed_step_splits_its_decodes_and_reads_no_freed_block(monkeypatch, option):
    monkeypatch.setattr(attention, "count_processors", lambda device: 132)
    sequences = [(1, 300), (70, 400), (1, 199)]
    inputs = attention_inputs(FP16, sequences, heads=2, kv_heads=1, padding_rows=1)
    expected = run_attention(reference.paged_attention, inputs, **option)
    for table, (rows, length) in zip(inputs[3], sequences, strict=True):
        first = length - rows
        table[: (first - 50 if "window" in option else first // 96 * 96) // 16] = 2**31 - 1
    assert_matches(run_attention(attention.paged_attention, inputs, **option)[:-1], expected[:-1])


def test_attention_addresses_a_cache_past_32_bits():
    query, keys, values, block_tables, *lengths = inputs = attention_inputs(FP16, decode(40))
    first_block = 2**31 // keys[0].numel()
    # Only the pages that are written get memory. The two caches overlap, to halve the address space.
    torch.use_deterministic_algorithms(False)
    storage = keys.new_empty(first_block + 2 * len(keys), *keys.shape[1:])
    storage[first_block:] = torch.cat([keys, values])
    far_inputs = query, storage[: -len(keys)], storage[len(keys) :], block_tables + first_block, *lengths
    assert_attention_matches(run_attention(attention.paged_attention, far_inputs), inputs)


def test_a_cache_in_another_layout_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        check_paged_attention(Target("triton", heads_first=True), MIXED)
