"""Updates, sleep and adapters, with quantization, tensor parallelism and speculation."""

import pytest
import torch
from safetensors.torch import load_file

from compiled_llm import RequestError
from tests.model_executor.formats.test_quantized_engines import rounded_copy
from tests.support import engines, oracle
from tests.support.adapters import LORA, assert_promise, generate, save_adapter, save_each_kind
from tests.support.checkpoints import save_tiny
from tests.support.compressed_checkpoints import group, save_compressed
from tests.support.marks import slow
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.compiles

PROMPTS = oracle.random_prompts([3, 110, 1, 17])
TWO_RANKS = {"tensor_parallel_size": 2}
KERNELS = {"enforce_eager": True}
INT8 = {"quantization": "int8", "quantize_activations": False}


def start(model, **options):
    return engines.start(model, max_logprobs=-1, **options)


def scores(llm):
    return torch.cat([result.logprobs for result in generate(llm, PROMPTS, None)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="module")
def mix(tiny_llama, tmp_path_factory):
    return [*save_each_kind(tiny_llama, tmp_path_factory.mktemp("adapters")), None]


@pytest.mark.parametrize(
    "options",
    [
        KERNELS | INT8,
        KERNELS | {"quantization": "int4", "quantize_activations": True, "kv_cache_dtype": "int8"},
        slow({"quantization": "int4"}),
        slow(TWO_RANKS | INT8),
    ],
    ids=["int8", "int4", "int4_compiled", "two_ranks_int8_compiled"],
)
def test_changed_engine_equals_a_fresh_one(tiny_llama, trained, options):
    with start(trained, **options) as llm:
        new = scores(llm)
    with start(tiny_llama, **options) as llm:
        old, compilations = scores(llm), llm.compile_report().compilations
        llm.update_weights(load_file(f"{trained}/model.safetensors"))
        assert torch.equal(scores(llm), new)
        llm.reload_weights()
        llm.sleep(2)
        llm.wake_up()
        assert torch.equal(scores(llm), old)
        assert llm.compile_report().compilations == compilations


def test_quantized_checkpoint_reloads_only_into_its_own_scheme(tiny_llama, trained, tmp_path):
    def compressed(source, name, bits):
        return save_compressed(source, tmp_path / name, {"all": group(num_bits=bits, strategy="channel")})

    first, second = compressed(tiny_llama, "first", 8), compressed(trained, "second", 8)
    with start(second, optimization_level=0) as llm:
        expected = scores(llm)
    with start(first, optimization_level=0) as llm:
        llm.reload_weights(second)
        with pytest.raises(ValueError, match="unlike this engine"):
            llm.reload_weights(compressed(tiny_llama, "narrow", 4))
        llm.sleep(2)
        llm.wake_up()
        assert torch.equal(scores(llm), expected)
    with start(tiny_llama, optimization_level=0) as llm, pytest.raises(ValueError, match="unlike this"):
        llm.reload_weights(second)


@pytest.mark.parametrize("options", [KERNELS, slow({})], ids=["kernels", "compiled"])
@pytest.mark.parametrize("bits", [4, 8])
def test_adapters_on_quantized_weights(tiny_llama, mix, tmp_path, bits, options):
    with start(tiny_llama, quantization=f"int{bits}", quantize_activations=False, **LORA, **options) as llm:
        assert_promise(rounded_copy(tiny_llama, tmp_path, bits), generate(llm, PROMPTS, mix), mix)


@pytest.mark.slow
@pytest.mark.parametrize("options", [KERNELS, slow({})], ids=["kernels", "compiled"])
def test_two_ranks(tiny_llama, trained, mix, tmp_path, options):
    new = load_file(f"{trained}/model.safetensors")
    with start(tiny_llama, **TWO_RANKS, **LORA | {"max_loras": 2}, **options) as llm:
        compilations = llm.compile_report().compilations
        with pytest.raises(ValueError, match="has the shape"):
            llm.update_weights(new | {"model.norm.weight": torch.ones(3)})
        with pytest.raises(RequestError, match="max_lora_rank"):
            llm.generate("a", lora_request=save_adapter(tiny_llama, tmp_path, r=21))
        assert_promise(tiny_llama, generate(llm, PROMPTS, mix), mix)
        llm.update_weights(new)
        llm.sleep(2)
        llm.wake_up()
        with pytest.raises(RequestError, match="still missing"):
            llm.generate("a")
        llm.update_weights(new)
        assert_promise(trained, generate(llm, PROMPTS, mix), mix)
        assert llm.compile_report().compilations == compilations


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3", "gpt2"])
def test_two_ranks_shard_an_adapter_of_a_merged_checkpoint(tmp_path, name):
    model_type, overrides = VARIANTS[name]
    model = save_tiny(tmp_path / "model", model_type, **overrides)
    mix = [save_adapter(model, tmp_path / "adapter"), None] * 2
    with start(model, **TWO_RANKS, **LORA, **KERNELS) as llm:
        assert_promise(model, generate(llm, PROMPTS, mix), mix)


def test_speculation_with_a_draft_model(tiny_llama, trained, mix):
    speculation = {"model": tiny_llama, "num_speculative_tokens": 2}
    with start(tiny_llama, speculative_config=speculation, **LORA, **KERNELS) as llm:
        assert_promise(tiny_llama, generate(llm, PROMPTS, mix, 8), mix)
        llm.sleep(2)
        llm.update_weights(load_file(f"{trained}/model.safetensors"))
        llm.wake_up()
        assert_promise(trained, generate(llm, PROMPTS, mix, 8), mix)


def test_adapters_on_int4_through_a_sleep_and_an_update(tiny_llama, trained, mix, tmp_path):
    """The input scales of int4 layers follow the new weights, and never reach an adapter."""
    options = {"quantization": "int4", "quantize_activations": False, **LORA, **KERNELS}
    with start(tiny_llama, speculative_config={"method": "ngram"}, **options) as llm:
        generate(llm, PROMPTS, mix)
        llm.sleep(2)
        llm.update_weights(load_file(f"{trained}/model.safetensors"))
        llm.wake_up()
        assert_promise(rounded_copy(trained, tmp_path, 4), generate(llm, PROMPTS, mix, 8), mix)
