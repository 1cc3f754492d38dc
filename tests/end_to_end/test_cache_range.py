"""The default cache on CPU is right for keys and values outside float16's range."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import start


@pytest.mark.compiles
@pytest.mark.parametrize("level", [0, 2])
def test_rescaled_keys_and_values_give_the_same_scores(tiny_llama, level):
    """Powers of two leave the model exactly the same function."""
    weights, prompts = load_file(f"{tiny_llama}/model.safetensors"), oracle.random_prompts([40, 3])
    with start(tiny_llama, optimization_level=level, dtype="auto") as llm:
        expected = oracle.generate(llm, prompts)
        for factor in (2.0**16, 2.0**40, 2.0**-30):
            factors = {
                "k": factor,
                "q": 1 / factor,
                "v": factor,
                "o": 1 / factor,
            }
            names = {f"model.layers.1.self_attn.{part}_proj.weight": each for part, each in factors.items()}
            llm.update_weights({name: weights[name] * each for name, each in names.items()})
            for ours, theirs in zip(oracle.generate(llm, prompts), expected, strict=True):
                torch.testing.assert_close(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-3)


def test_a_large_bias_on_the_keys_makes_the_default_cache_float32(tmp_path):
    def shift(tensors):
        biases = {name: x for name, x in tensors.items() if name.endswith("k_proj.bias")}
        # The last pair of a head hardly turns, so the bias adds nearly the same to every score.
        return tensors | {name: x + 3000 * (torch.arange(len(x)) % 12 == 11) for name, x in biases.items()}

    plain = save_tiny(tmp_path / "plain", dtype=torch.float32, attention_bias=True, rope_theta=1e9)
    model, prompts = edited_copy(plain, tmp_path / "biased", tensors=shift), oracle.random_prompts([40])
    with start(model, optimization_level=0, dtype="auto") as llm:
        oracle.assert_auto_promise(model, oracle.generate(llm, prompts))
    with start(model, optimization_level=0, dtype="auto", kv_cache_dtype="float16") as llm:
        blurred = oracle.generate(llm, prompts)
    with pytest.raises(AssertionError):
        oracle.assert_auto_promise(model, blurred)
