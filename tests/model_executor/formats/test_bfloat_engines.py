"""Engines on bf16 checkpoints. A processor without bf16 instructions runs a model of them."""

import pytest
import torch
from safetensors.torch import load_file

from compilation.ops.bfloat import spilled_panels
from model_executor.control import GetWeightBytes
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.kernels.cpu import processor
from tests.support import adapters, oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import MATMUL_FUSIONS, replayed, runner_of, start
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

KERNELS = {"optimization_level": 0, "kernel_backend": "cpu", "attention_backend": "cpu"}
PROMPTS = oracle.random_prompts([120, 3, 40])


@pytest.fixture
def rounding(monkeypatch):
    monkeypatch.setattr(processor, "has_bfloat_dots", lambda: True)


@pytest.fixture(scope="module")
def calm_llama(tiny_llama, tmp_path_factory):
    """The tiny Llama's large weights make it three times as sensitive to rounding as SmolLM2 is."""

    def halve(tensors):
        return {name: x / 2 if "_proj" in name else x for name, x in tensors.items()}

    return edited_copy(tiny_llama, tmp_path_factory.mktemp("calm"), tensors=halve)


def matrices(llm):
    return [part for part in runner_of(llm).model.modules() if isinstance(part, BFloatMatrix)]


def logprobs(llm, prompts=PROMPTS):
    return torch.cat([each.logprobs for each in oracle.generate(llm, prompts)])


@pytest.mark.slow
def test_12_bits_change_no_result_and_take_under_four_fifths(tmp_path):
    model, results, sizes = save_tiny(tmp_path, hidden_size=288, intermediate_size=512), [], []
    for compress_weights in (False, True):
        with start(model, compress_weights=compress_weights, **KERNELS) as llm:
            results.append(logprobs(llm))
            sizes += llm.control(GetWeightBytes())
    assert torch.equal(*results) and sizes[1] < 0.8 * sizes[0]


def test_an_update_that_packs_badly_needs_no_compile_and_can_be_undone(tiny_llama, tmp_path):
    def spread(tensors):
        return {
            name: x * 4.0 ** -(torch.arange(x.shape[-1]) % 12) if x.ndim == 2 else x
            for name, x in tensors.items()
        }

    wild = edited_copy(
        tiny_llama, tmp_path, tensors=lambda given: {name: x.bfloat16() for name, x in spread(given).items()}
    )
    with start(tiny_llama, **{} if processor.gains_from_12_bits() else {"compress_weights": True}) as llm:
        before, compilations = logprobs(llm), llm.compile_report().compilations
        llm.update_weights(load_file(f"{wild}/model.safetensors"))
        assert all(spilled_panels(each.weight).any() for each in matrices(llm))
        oracle.assert_float32_promise(wild, oracle.generate(llm, PROMPTS))
        llm.reload_weights()
        assert torch.equal(logprobs(llm), before) and llm.compile_report().compilations == compilations


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_rounded_rows_keep_the_promise_and_every_bit_under_load(calm_llama, rounding, backend):
    with start(calm_llama, {"backend": backend, "custom_ops": ["none"]}, dtype="auto") as llm:
        assert [each.rounds_inputs for each in matrices(llm)].count(False) == 1  # the output projection
        together = oracle.generate(llm, PROMPTS)
        oracle.assert_auto_promise(calm_llama, together)
        llm.reset_prefix_cache()
        assert all(torch.equal(logprobs(llm, [each.prompt]), each.logprobs) for each in together)
        assert [llm.compile_report().pass_matches[name] for name in ("fuse_silu_mul", *MATMUL_FUSIONS)] == [
            3,
            6,
            6,
        ]
        assert ("full_decode", 1) in replayed(llm)
        report = llm.verify()
    assert report and "rounded activations" in report.measure


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "auto", "quantize_activations": False}])
def test_no_row_is_rounded_for_one_who_says_so(tiny_llama, rounding, options):
    with start(tiny_llama, **KERNELS, **options) as llm:
        assert {each.rounds_inputs for each in matrices(llm)} == {False}


def test_adapters_and_experts_get_rounded_rows(rounding, tmp_path):
    # With every expert chosen, rounding cannot send a token to another.
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    model = save_tiny(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, **experts)
    loras = [adapters.save_adapter(model, tmp_path / "lora", r=4, target_modules=["q_proj", "o_proj"]), None]
    results = []
    for dtype in ("float32", "auto"):
        with start(
            model, dtype=dtype, kv_cache_dtype="float32", max_logprobs=-1, **KERNELS, **adapters.LORA
        ) as llm:
            results.append([each.logprobs[:1] for each in adapters.generate(llm, PROMPTS[1:], loras)])
    assert 1e-8 < oracle.mean_kl(*results) < oracle.KL_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_a_real_model_keeps_the_promise_with_rounded_rows(rounding, size):
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    with start(model, dtype="auto", **KERNELS) as llm:
        texts = ["The capital of France is", "def fibonacci(n):", "Es war einmal ein kleines Dorf"]
        prose = [llm.get_tokenizer().encode(text) for text in texts]
        oracle.assert_auto_promise(model, oracle.generate(llm, prose, 32))
        oracle.assert_auto_promise(model, oracle.generate(llm, oracle.random_prompts([24] * 12, 49152)))
