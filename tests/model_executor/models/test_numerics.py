"""Every architecture against Transformers in fp32."""

import pytest
import torch

from tests.support.checkpoints import edited_copy
from tests.support.engines import MATMUL_FUSIONS
from tests.support.marks import slow
from tests.support.oracle import assert_auto_promise, assert_float32_promise, generate, random_prompts
from tests.support.variants import (
    BLOCK_SIZE,
    PROMPT_LENGTHS,
    VARIANTS,
    assert_same_model,
    run,
    start,
)

# Each block's residual add meets the next norm, and each layer has one MLP and one attention.
LLAMA_FUSIONS = {"fuse_add_rms_norm": 4, "fuse_silu_mul": 2, "fuse_rope_kvcache": 2}
FUSIONS = {
    "llama": LLAMA_FUSIONS,
    "mistral": LLAMA_FUSIONS,
    "qwen2": LLAMA_FUSIONS,
    "qwen3": {"fuse_add_rms_norm": 4, "fuse_silu_mul": 2, "fuse_qk_norm_rope_kvcache": 2},
    "qwen3_moe": {"fuse_add_rms_norm": 4, "fuse_silu_mul": 1, "fuse_qk_norm_rope_kvcache": 2},
    "gemma2": {"fuse_add_rms_norm": 4, "fuse_gelu_mul": 2, "fuse_rope_kvcache": 2},
    "gemma3": {"fuse_add_rms_norm": 4, "fuse_gelu_mul": 2, "fuse_qk_norm_rope_kvcache": 2},
    "phi3": LLAMA_FUSIONS,
    "gpt2": {"fuse_activation_matmul": 2},
}
# On the CPU kernels: residuals and norms. Gemma has a norm between each matmul and its residual.
INTO_MATMULS = {"qwen3_moe": [3, 3], "gemma2": [0, 1], "gemma3": [0, 1], "gpt2": [4, 4]}


def fusions(report):
    others = [*MATMUL_FUSIONS, "fuse_embedding", "fuse_last_layer_norm"]
    names = (name for name in report.pass_matches if name.startswith("fuse_") and name not in others)
    return {name: report.pass_matches[name] for name in names if report.pass_matches[name]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_eager_keeps_the_promise_and_reads_every_tensor(checkpoint, variant, loader_warnings):
    assert_same_model(checkpoint(variant), checkpoint(variant))
    assert loader_warnings == []


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@pytest.mark.parametrize(
    "variant", [name if name in ("qwen3_moe", "gemma3", "gpt2") else slow(name) for name in FUSIONS]
)
def test_compiled_keeps_the_promise_and_fuses_every_layer(checkpoint, variant, backend):
    compilation = {"backend": backend, "custom_ops": ["none"]}
    with start(checkpoint(variant), level=2, compilation_config=compilation) as llm:
        assert_float32_promise(checkpoint(variant), generate(llm, random_prompts(PROMPT_LENGTHS)))
        report = llm.compile_report()
    assert fusions(report) == FUSIONS[variant] | ({} if variant == "gpt2" else {"fuse_rms_norm": 1})
    assert [report.pass_matches[name] for name in MATMUL_FUSIONS] == INTO_MATMULS.get(variant, [4, 4])
    assert report.compilations in (0, report.distinct_pieces), "a piece was compiled again for one token"
    assert any(bucket.replays for bucket in report.buckets if bucket.kind == "full_decode")
    assert not [op for op in report.unrecorded_ops if "compiled_llm" in op]


@pytest.mark.slow
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant not in FUSIONS])
def test_compiled_keeps_the_promise_with_other_options(checkpoint, variant):
    assert_same_model(checkpoint(variant), checkpoint(variant), level=2)


@pytest.mark.slow
@pytest.mark.parametrize("custom_ops", ["all", "none"])
@pytest.mark.parametrize("variant", ["gemma3", "phi3"])
def test_fusions_match_either_form_of_the_ops(checkpoint, variant, custom_ops):
    with start(checkpoint(variant), level=2, compilation_config={"custom_ops": [custom_ops]}) as llm:
        assert_float32_promise(checkpoint(variant), generate(llm, random_prompts(PROMPT_LENGTHS)))
        lone_norm = {"fuse_rms_norm": 1} if custom_ops == "none" else {}
        assert fusions(llm.compile_report()) == FUSIONS[variant] | lone_norm


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("variant", ["qwen3_moe", "gemma3", "phi3", "gpt2"])
def test_fusions_match_on_the_triton_kernels_in_16_bits(checkpoint, variant):
    pytest.importorskip("triton")
    options = {"kernel_backend": "triton", "attention_backend": "triton", "dtype": "float16"}
    with start(checkpoint(variant), level=2, compilation_config={"cudagraph_mode": "NONE"}, **options) as llm:
        results = generate(llm, random_prompts([5, 30]))
        # Only the CPU's matmul takes an activation in.
        assert fusions(llm.compile_report()) == ({} if variant == "gpt2" else FUSIONS[variant])
    assert_auto_promise(checkpoint(variant), results)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 2])
def test_real_gpt2(level, loader_warnings):
    name = "openai-community/gpt2"
    with start(name, level) as llm:
        text = llm.get_tokenizer().encode("The capital of France is")
        results = generate(llm, [text, *random_prompts([1, 1000], vocab_size=50257)], max_tokens=24)
    assert_float32_promise(name, results)
    assert loader_warnings == []


@pytest.mark.parametrize(
    ("variant", "tensor", "neutral"),
    [
        ("llama", "layers.1.self_attn.o_proj.bias", 0),
        ("llama", "layers.1.mlp.up_proj.bias", 0),
        ("llama", "model.norm.weight", 1),
        ("qwen2", "layers.1.self_attn.k_proj.bias", 0),
        ("qwen3", "layers.1.self_attn.q_norm.weight", 1),
        ("qwen3_moe", "experts.6.down_proj.weight", 0),
        ("gemma2", "layers.1.post_feedforward_layernorm.weight", 0),
        ("gemma3", "layers.1.self_attn.k_norm.weight", 0),
        ("gpt2", "h.1.ln_2.bias", 0),
        ("gpt2", "h.1.ln_1.weight", 1),
    ],
)
def test_the_check_notices_a_dropped_tensor(checkpoint, tmp_path, variant, tensor, neutral):
    def drop(tensors):
        (name,) = (name for name in tensors if name.endswith(tensor))
        return tensors | {name: torch.full_like(tensors[name], neutral)}

    broken = edited_copy(checkpoint(variant), tmp_path, tensors=drop)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_model(broken, checkpoint(variant))


NO_SCALING = {"rope_parameters": {"rope_type": "default"}}


@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 24}),
        *((variant, {"sliding_window": 384}) for variant in ("mistral", "qwen2", "gemma2", "gemma3", "phi3")),
        ("mistral", {"sliding_window": 22}),
        *((variant, NO_SCALING) for variant in ("llama", "llama_linear", "llama_yarn")),
        ("gemma3", {"rope_parameters": {"full_attention": {"rope_type": "default"}}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
    ids=str,
)
def test_the_check_notices_a_dropped_setting(checkpoint, variant, overrides):
    with pytest.raises(AssertionError, match="not close"):
        assert_same_model(checkpoint(variant), checkpoint(variant), hf_overrides=overrides)


@pytest.mark.parametrize("variant", ["llama", "gemma3", "gpt2"])
def test_decode_equals_prefill_at_the_same_position(checkpoint, variant):
    with start(checkpoint(variant), enable_prefix_caching=False) as llm:
        (decoded,) = generate(llm, random_prompts([2 * BLOCK_SIZE - 3]))
        prompts = [decoded.prompt + decoded.tokens[:count] for count in range(len(decoded.tokens))]
        prefilled = torch.cat([result.logprobs for result in generate(llm, prompts, max_tokens=1)])
    torch.testing.assert_close(decoded.logprobs, prefilled, rtol=0, atol=1e-4)


@pytest.mark.parametrize("chunk", [BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1])
@pytest.mark.parametrize("variant", ["llama", "gemma3", "gpt2"])
def test_chunked_prefill_equals_unchunked(checkpoint, variant, chunk):
    (whole,) = run(checkpoint(variant), [70], max_num_batched_tokens=128)
    (chunked,) = run(checkpoint(variant), [70], max_num_batched_tokens=chunk)
    torch.testing.assert_close(chunked.logprobs, whole.logprobs, rtol=0, atol=1e-4)
