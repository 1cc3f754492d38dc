"""Each way of storing a model is divided rightly. No count of ranks divides the tiny vocabulary."""

import pytest

from model_executor.platforms import CpuPlatform
from tests.support.checkpoints import save_tiny
from tests.support.engines import runner_of
from tests.support.marks import slow
from tests.support.ranks import answers, assert_same, one_rank_answers, start
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.compiles

KERNELS = {"kernel_backend": "cpu", "attention_backend": "cpu"}


def save(folder, variant, **changes):
    model_type, options = VARIANTS[variant]
    return save_tiny(folder, model_type, **{"num_hidden_layers": 2} | options | changes)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        slow("phi3", {"num_key_value_heads": 1}),
        ("qwen3_moe", {"attention_bias": True, "tie_word_embeddings": True}),
        *(slow(name, {}) for name in VARIANTS),
    ],
)
def test_two_ranks(tmp_path, variant, changes):
    model = save(tmp_path, variant, **changes)
    with start(model, **KERNELS) as llm:
        assert_same(answers(llm), one_rank_answers(model))


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_quantized_with_a_tied_head(tmp_path, quantization):
    """The ranks cut between groups here, and between the 256 inputs that share a float16 in int4,
    so they round as one rank does.
    """
    model = save(tmp_path, "qwen3", head_dim=256, intermediate_size=512)
    options = {"quantization": quantization, "quantization_group_size": 32, "quantize_activations": False}
    with start(model, **options, **KERNELS) as llm:
        assert_same(answers(llm), one_rank_answers(model, **options, **KERNELS))


@pytest.mark.slow
def test_balanced_int4_through_the_passes(tmp_path):
    """Each rank has two slices of queries, and the one key/value head that both keep."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "intermediate_size": 512}
    model = save(tmp_path, "qwen3", **sizes)
    options = {"quantization": "int4", "quantization_group_size": 32, "quantize_activations": False}
    with start(model, ranks=1, **options, **KERNELS) as llm:
        assert any(name.endswith("input_scales") for name, _ in runner_of(llm).model.named_parameters())
        expected = answers(llm)
    with start(model, 2, compilation={"backend": "eager"}, **options, **KERNELS) as llm:
        assert_same(answers(llm), expected)
        assert llm.compile_report().pass_matches["drop_unsampled_rows"] == 3


@pytest.mark.slow
def test_four_ranks_share_two_kv_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "device_count", lambda _: 4)
    model = save(tmp_path, "llama", num_attention_heads=8, intermediate_size=108)
    with start(model, ranks=4) as llm:
        assert_same(answers(llm), one_rank_answers(model))
