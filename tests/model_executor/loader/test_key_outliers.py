"""8-bit caches, with keys of which a few features are far larger than the others."""

import pytest

from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import runner_of, start

PROMPTS = oracle.random_prompts([60, 110])
# The two features that RoPE turns most slowly.
SLOWEST = slice(11, None, 12)


def large_bias(tensors):
    tensors["model.layers.1.self_attn.k_proj.bias"][SLOWEST] = 300
    return tensors


def larger(keys, queries):
    """The scores stay as they are."""

    def edit(tensors):
        for name, factor in ((keys, 128), (queries, 1 / 128)):
            tensors[f"model.layers.1.self_attn.{name}.weight"][SLOWEST] *= factor
        return tensors

    return edit


def error(model, **options):
    with start(model, **options) as llm:
        results, caches = oracle.generate(llm, PROMPTS), runner_of(llm).caches
    expected = [oracle.expected_logprobs(model, each) for each in results]
    return oracle.mean_kl(expected, [each.logprobs for each in results]), [each.shape[-1] for each in caches]


@pytest.mark.compiles
@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("model_type", "edit"),
    [("qwen2", large_bias), ("qwen3", larger("k_norm", "q_norm")), ("llama", larger("k_proj", "q_proj"))],
    ids=["bias", "norm", "weight"],
)
def test_outliers_cost_little_and_only_their_layer_grows(tmp_path, model_type, edit, dtype):
    plain = save_tiny(tmp_path / "plain", model_type, num_hidden_layers=2)
    model = edited_copy(plain, tmp_path / "outliers", tensors=edit)
    usual, sizes = error(plain, kv_cache_dtype=dtype, optimization_level=0)
    assert sizes == [28] * 4
    for options in ({"optimization_level": 0}, {"enforce_eager": True}):
        found, sizes = error(model, kv_cache_dtype=dtype, **options)
        assert found < 2 * usual and sizes == [28, 28, 52, 28]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_compiled_equals_the_kernels_alone(tmp_path, dtype):
    plain = save_tiny(tmp_path / "plain", "qwen2", num_hidden_layers=2)
    model, logprobs = edited_copy(plain, tmp_path / "outliers", tensors=large_bias), []
    for is_eager in (True, False):
        with start(model, kv_cache_dtype=dtype, enforce_eager=is_eager) as llm:
            logprobs.append([each.logprobs for each in oracle.generate(llm, PROMPTS)])
    assert oracle.mean_kl(*logprobs) < oracle.KL_TOLERANCE
