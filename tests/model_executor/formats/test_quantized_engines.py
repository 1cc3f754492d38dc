"""A quantized engine equals Transformers on the weights that its codes stand for."""

import pytest
import torch

from compilation.ops.quantized import Coding
from model_executor.formats.rounding import input_scales, quantize
from model_executor.layers.context import state_layout
from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import runner_of, start
from tests.support.marks import slow
from tests.support.variants import VARIANTS

PROMPTS = oracle.random_prompts([1, 7, 110])
EAGER = {"backend": "eager"}


def rounded_copy(model, folder, bits):
    """In fp32, which holds a code times its scale exactly."""

    def rounded(name, tensor):
        tied = "lm_head.weight" not in names and name.endswith(("embed_tokens.weight", "wte.weight"))
        is_head = tied or name == "lm_head.weight"
        if not is_head and (tensor.ndim == 1 or not any(part in name for part in ("_proj", ".c_"))):
            return tensor.float()
        if bits == 8:
            stored = 8, 128, torch.float16
        elif is_head:
            stored = Coding(6, scaling="nested_halves").number, 16, torch.int16
        else:
            width = 4 if any(part in name for part in ("gate_proj", "up_proj", "c_fc")) else 5
            stored = Coding(width, scaling="nested").number, 32, torch.int16
        matrix = tensor.mT if ".c_" in name else tensor
        balanced = bits == 4 and any(part in name for part in (".q_proj", ".k_proj", "v_proj", "c_attn"))
        factors = input_scales(matrix) if balanced else 1
        result = quantize((matrix / factors).flatten(0, -2), *stored)
        matrix = result.dequantized().view(matrix.shape) * factors
        return (matrix.mT if ".c_" in name else matrix).contiguous()

    def edit(tensors):
        names.update(tensors)
        return {name: rounded(name, tensor) for name, tensor in tensors.items()}

    names = set()
    return edited_copy(model, folder, tensors=edit)


@pytest.mark.compiles
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("variant", ["llama", "qwen3", "qwen3_moe", "gemma2", "phi3", "gpt2"])
def test_each_architecture_on_the_references_and_the_kernels(tmp_path, variant, bits):
    model_type, settings = VARIANTS[variant]
    model = save_tiny(tmp_path / "model", model_type, **{"num_hidden_layers": 2, **settings})
    expected = rounded_copy(model, tmp_path / "rounded", bits)
    for options in ({"optimization_level": 0}, {"enforce_eager": True}):
        with start(model, quantization=f"int{bits}", quantize_activations=False, **options) as llm:
            oracle.assert_float32_promise(expected, oracle.generate(llm, PROMPTS, 3))


@pytest.mark.compiles
@pytest.mark.parametrize("level", [slow(1), 2, slow(3)])
def test_compiled_and_then_from_the_cache(tmp_path, level):
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=2)
    expected = rounded_copy(model, tmp_path / "rounded", 4)
    for warm in (False, True):
        with start(model, quantization="int4", quantize_activations=False, optimization_level=level) as llm:
            oracle.assert_float32_promise(expected, oracle.generate(llm, PROMPTS, 3))
            report = llm.compile_report()
            assert (report.cache_hit, report.unrecorded_ops) == (warm, [])
            assert report.pass_matches.get("fuse_silu_mul") == (2 if level > 1 else None)


@pytest.mark.compiles
@pytest.mark.parametrize("bits", [4, 8])
def test_rounded_activations_stay_close_and_their_fusion_changes_no_bit(tiny_llama, tmp_path, bits):
    options = {"quantization": f"int{bits}", "quantize_activations": True}
    with (
        start(tiny_llama, EAGER, **options) as fused,
        start(tiny_llama, enforce_eager=True, **options) as apart,
    ):
        matches = fused.compile_report().pass_matches
        assert [matches[name] for name in ("fuse_norm_quant", "fuse_act_quant", "fuse_silu_mul")] == [
            6 if bits == 8 else 3,
            6,
            3,
        ]
        results = oracle.generate(fused, PROMPTS)
        for result, other in zip(results, oracle.generate(apart, PROMPTS), strict=True):
            assert torch.equal(result.logprobs, other.logprobs)
    exact = rounded_copy(tiny_llama, tmp_path, bits)
    expected = [oracle.expected_logprobs(exact, result) for result in results]
    assert 1e-7 < oracle.mean_kl(expected, [result.logprobs for result in results]) < 5e-3


@pytest.mark.parametrize(("quantization", "share"), [("int8", 0.53), ("int4", 0.33)])
def test_no_wide_copy_of_a_matrix_stays(tmp_path, quantization, share):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    model = save_tiny(tmp_path, tie_word_embeddings=True, **sizes)

    def weight_bytes(**options):
        with start(model, optimization_level=0, **options) as llm:
            return sum(parameter.nbytes for parameter in runner_of(llm).model.parameters())

    assert weight_bytes(quantization=quantization) < share * weight_bytes()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [slow("float32", 1e-9), ("float16", 1e-5), slow("bfloat16", 1e-3), ("int8", 3e-3), ("fp8", 3e-2)],
)
def test_each_cache_type(tiny_llama, dtype, limit):
    for options in ({"optimization_level": 0}, {"compilation": EAGER}):
        with start(
            tiny_llama, kv_cache_dtype=dtype, dtype="auto", quantize_activations=False, **options
        ) as llm:
            runner, results = runner_of(llm), oracle.generate(llm, PROMPTS)
            assert runner.caches[0].dtype == getattr(torch, dtype.replace("fp8", "uint8"))
            assert (
                sum(cache[0].nbytes for cache in runner.caches) == state_layout(runner.model).block_bytes[0]
            )
        expected = [oracle.expected_logprobs(tiny_llama, result) for result in results]
        assert oracle.mean_kl(expected, [result.logprobs for result in results]) < limit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "hqq"}, "must be one of int8, int4, fp8, compressed-tensors"),
        ({"quantization": "compressed-tensors"}, "no compressed-tensors checkpoint"),
        ({"quantization": "int4", "quantization_group_size": 48}, "multiple of 32"),
        ({"quantization_group_size": 64}, "is for quantization int8 or int4"),
        ({"quantize_activations": True}, "needs quantized weights"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be one of"),
    ],
)
def test_bad_options(tiny_llama, options, message):
    with pytest.raises(ValueError, match=message):
        start(tiny_llama, optimization_level=0, **options)
