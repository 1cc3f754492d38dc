"""Engines beyond a plain Llama: other families, imported models, experts and quantized weights."""

import pytest

from tests.gpu.device import HALF, TRITON
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import replayed, start

pytestmark = pytest.mark.gpu

GPU = {**TRITON, "num_gpu_blocks_override": 64}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
FAMILIES = {
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "gemma2": {"sliding_window": 12},
    "gpt2": {},
    "gpt_neox": {"num_key_value_heads": 6},  # which is imported
}
PROMPTS = oracle.random_prompts([20, 1, 3])
GRAPHS = {"cudagraph_capture_sizes": [1, 4]}


def generate(llm):
    results = oracle.generate(llm, PROMPTS, 3) + oracle.generate(llm, oracle.random_prompts([2], seed=1), 3)
    assert replayed(llm)
    return results


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_with_fused_matmuls_equals_transformers(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type, num_hidden_layers=2, **FAMILIES[model_type])
    with start(model, GRAPHS, **GPU, fuse_decode_matmuls=True) as llm:
        oracle.assert_float32_promise(model, generate(llm))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3", {"fuse_decode_matmuls": True}),
        ("qwen3", {"quantization": "int8"}),
        ("qwen3", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ("qwen3_moe", {"quantization": "int4"}),
    ],
    ids=str,
)
def test_an_engine_in_16_bits_passes_verify(tmp_path, model_type, options):
    model = save_tiny(tmp_path, model_type, HALF.dtype, num_hidden_layers=2, **FAMILIES[model_type])
    small = {"dtype": str(HALF.dtype).removeprefix("torch."), "max_num_seqs": 4, "max_num_batched_tokens": 20}
    with start(model, GRAPHS, **GPU, **small, **options) as llm:
        report = llm.verify(bisect=False)
    assert report, str(report)
