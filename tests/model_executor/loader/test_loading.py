"""The forms in which checkpoints of one model are really found."""

import pytest
import torch
from safetensors.torch import load_file

from model_executor.checkpoint import CheckpointError
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.oracle import assert_float32_promise, transformers_model
from tests.support.variants import LINEAR, LLAMA3, YARN, assert_same_model, run, start


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@pytest.mark.parametrize(
    ("variant", "old_keys"),
    [
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama_linear", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama_yarn", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
        ("gemma2", {"rope_theta": 10000.0, "rope_scaling": None}),
        ("gemma3", {"rope_scaling": LINEAR, "rope_local_base_freq": 300.0, "sliding_window_pattern": 2}),
        ("phi3", {"rope_theta": 10000.0, "partial_rotary_factor": 0.75}),
    ],
)
def test_old_and_new_keys_agree_at_position_300(checkpoint, tmp_path, variant, old_keys):
    def as_transformers_4(config):
        return without(config, "rope_parameters", "layer_types") | {"rope_theta": 50000.0} | old_keys

    old = edited_copy(checkpoint(variant), tmp_path, config=as_transformers_4)
    (from_old,), (from_new,) = run(old, [300]), run(checkpoint(variant), [300])
    assert torch.equal(from_old.logprobs, from_new.logprobs)
    assert_float32_promise(old, [from_old])


@pytest.mark.parametrize("variant", ["llama_linear", "llama_yarn"])
def test_scaled_rope_runs_past_max_position_embeddings(checkpoint, tmp_path, variant):
    model = edited_copy(
        checkpoint(variant), tmp_path, lambda config: config | {"max_position_embeddings": 96}
    )
    assert_same_model(model, model, lengths=[370])


def with_prefixes(prefixes):
    def rename(tensors):
        renamed = {}
        for name, tensor in tensors.items():
            (old,) = (prefix for prefix in prefixes if name.startswith(prefix))
            renamed[prefixes[old] + name.removeprefix(old)] = tensor
        return renamed

    return rename


def test_gpt2_without_a_prefix_and_with_its_masks(checkpoint, tmp_path, loader_warnings):
    def as_on_the_hub(tensors):
        return with_prefixes({"transformer.": ""})(tensors) | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}

    assert_same_model(edited_copy(checkpoint("gpt2"), tmp_path, tensors=as_on_the_hub), checkpoint("gpt2"))
    assert loader_warnings == []


def test_multimodal_gemma3_under_the_new_prefixes(checkpoint, tmp_path, loader_warnings):
    rename = with_prefixes(
        {
            "language_model.model.": "model.language_model.",
            "vision_tower.": "model.vision_tower.",
            "multi_modal_projector.": "model.multi_modal_projector.",
        }
    )
    original = checkpoint("gemma3_multimodal")
    assert_same_model(edited_copy(original, tmp_path, tensors=rename), original)
    assert loader_warnings == []


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_stored_apart_or_stacked(checkpoint, tmp_path, stacked, loader_warnings):
    original = checkpoint("qwen3_moe")
    model = edited_copy(original, tmp_path)
    transformers_model(original).save_pretrained(model, save_original_format=not stacked)
    assert ("model.layers.1.mlp.experts.gate_up_proj" in load_file(f"{model}/model.safetensors")) == stacked
    assert_same_model(model, original)
    assert loader_warnings == []


def test_shards(tmp_path):
    model = save_tiny(tmp_path, dtype=torch.float16, shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_model(model, model)


def test_a_tensor_that_the_config_gives_no_use_is_reported(checkpoint, loader_warnings):
    start(checkpoint("llama"), hf_overrides={"mlp_bias": False}).close()
    (warning,) = loader_warnings
    assert "6 tensors" in warning and "mlp.down_proj.bias" in warning


@pytest.mark.parametrize(
    ("variant", "overrides", "message"),
    [
        ("mistral", {"attention_bias": True}, "lack the tensor model.layers.0.self_attn.q_proj.bias"),
        ("qwen3_moe", {"moe_intermediate_size": 45}, r"experts.0.gate_proj.weight .* implies \[45, 72\]"),
        ("gpt2", {"n_layer": 3}, "lack the tensor transformer.h.2.ln_1.weight"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(checkpoint, variant, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        start(checkpoint(variant), hf_overrides=overrides)


@pytest.mark.parametrize("variant", ["qwen3_moe", "gemma3_multimodal", "gpt2"])
def test_dummy_weights(checkpoint, variant):
    assert all(result.logprobs.isfinite().all() for result in run(checkpoint(variant), load_format="dummy"))
