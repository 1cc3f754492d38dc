"""The default cache on CPU is right for keys and values outside float16's range."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle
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
