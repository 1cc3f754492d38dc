"""What config.json may say, and what is refused."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.models.registry import read_spec
from tests.support.variants import LINEAR, LLAMA3, VARIANTS, YARN

SIZES = {
    "vocab_size": 300,
    "hidden_size": 256,
    "intermediate_size": 100,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}


def spec_of(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return read_spec(Checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("model_type", "architecture", "given"),
    [
        ("llama", "LlamaForCausalLM", SIZES),
        ("mistral", "MistralForCausalLM", SIZES),
        ("qwen2", "Qwen2ForCausalLM", SIZES),
        ("qwen2", "Qwen2ForCausalLM", SIZES | {"use_sliding_window": True}),
        ("qwen3", "Qwen3ForCausalLM", SIZES | {"sliding_window": 7, "max_window_layers": 0}),
        ("qwen3_moe", "Qwen3MoeForCausalLM", SIZES),
        ("qwen3_moe", "Qwen3MoeForCausalLM", SIZES | {"num_experts": 9}),
        ("gemma2", "Gemma2ForCausalLM", {}),
        ("gemma3_text", "Gemma3ForCausalLM", {}),
        ("gemma3", "Gemma3ForConditionalGeneration", {"text_config": {"rope_scaling": LINEAR}}),
        ("phi3", "Phi3ForCausalLM", SIZES),
        ("gpt2", "GPT2LMHeadModel", {}),
    ],
)
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, model_type, architecture, given):
    sparse = spec_of(tmp_path, given | {"model_type": model_type, "architectures": [architecture]})
    complete = json.loads(AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False))
    assert sparse == spec_of(tmp_path, complete)


@pytest.mark.parametrize(
    ("variant", "overrides", "length"),
    [
        ("llama", {}, 384),
        ("llama_linear", {}, 4 * 384),
        ("llama_yarn", {}, 384),
        ("llama_yarn", {"max_position_embeddings": 100}, 4 * 96),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2}}, 2 * 384),
        ("gemma3", {}, 384),
    ],
)
def test_rope_scaling_sets_the_longest_context(checkpoint, variant, overrides, length):
    assert read_spec(Checkpoint(checkpoint(variant)), overrides).max_position_embeddings == length


def test_added_rope_scaling_keeps_the_checkpoints_theta(checkpoint):
    rope = read_spec(Checkpoint(checkpoint("llama")), {"rope_scaling": YARN}).layers[0].rope
    assert (rope.rope_type, rope.theta) == ("yarn", 50000)


@pytest.mark.parametrize(
    ("variant", "overrides", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("phi3", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "yarn.*built-in Phi-3"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}, "dynamic"),
        ("gemma3", {"rope_parameters": LINEAR}, "full_attention"),
        ("llama", {"rope_parameters": {"full_attention": LINEAR}}, "per layer type"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, "high_freq_factor"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"hidden_act": "gelu"}, "'gelu'"),
        ("gemma2", {"hidden_activation": "gelu"}, "'gelu'"),
        ("gpt2", {"activation_function": "relu"}, "'relu'"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_multimodal", {"text_config": {"use_bidirectional_attention": True}}, "bidirectional"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_multimodal", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual chunk"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_head": 7}, "n_head"),
        ("llama", {"num_key_value_heads": 4}, "key/value heads"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (
            "llama",
            {"architectures": ["MambaForCausalLM"], "auto_map": {}},
            "Mamba.*built in: .*LlamaForCausalLM",
        ),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, variant, overrides, named):
    with pytest.raises(CheckpointError, match=named):
        read_spec(Checkpoint(checkpoint(variant)), overrides)


def damaged(values):
    """Copies with one value, at any depth, replaced by junk."""
    for key, value in values.items():
        nested = damaged(value) if isinstance(value, dict) else ()
        for junk in (None, "x", -1, 0, 0.5, True, float("nan"), [[]], {"x": []}, *nested):
            yield values | {key: junk}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_malformed_value_raises_nothing_but_a_checkpoint_error(checkpoint, tmp_path, variant):
    values = json.loads(Path(checkpoint(variant), "config.json").read_text())
    refused = 0
    for config in damaged(values | {"rope_scaling": None, "quantization_config": None}):
        try:
            hash(spec_of(tmp_path, config))  # junk that slipped into a spec is often not hashable
        except CheckpointError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("form", ["rope_parameters", "rope_scaling"])
def test_an_override_of_rope_replaces_what_is_stored(tmp_path, form):
    spec_of(tmp_path, SIZES | {"architectures": ["LlamaForCausalLM"], form: LLAMA3 | {"rope_theta": 500.0}})

    def rope(**overrides):
        found = read_spec(Checkpoint(str(tmp_path)), overrides).layers[0].rope
        return found.rope_type, found.theta

    assert rope(rope_theta=1e6) == ("llama3", 1e6)
    assert rope(rope_scaling=None) == rope(rope_parameters=None) == ("default", 500)
    assert rope(rope_parameters={"rope_type": "linear", "factor": 2.0}) == ("linear", 500)
    with pytest.raises(CheckpointError, match="'dynamic' is not supported"):
        rope(rope_scaling={"type": "dynamic"})
    with pytest.raises(CheckpointError, match="needs a rope_type"):
        rope(rope_scaling={"factor": 2.0})


def test_an_override_of_rope_keeps_each_layer_type_its_theta(tmp_path):
    by_type = {"full_attention": LINEAR | {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 50.0}}
    spec_of(tmp_path, {"architectures": ["Gemma3ForCausalLM"], "rope_parameters": by_type})
    for overrides, full in (({"rope_theta": 9.0}, ("linear", 9)), ({"rope_scaling": None}, ("default", 500))):
        layers = read_spec(Checkpoint(str(tmp_path)), overrides).layers
        assert {(layer.rope.rope_type, layer.rope.theta) for layer in layers} == {full, ("default", 50)}


def test_an_override_of_rope_belongs_in_the_text_config_if_there_is_one(tmp_path):
    spec_of(tmp_path, {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": {"head_dim": 8}})
    checkpoint = Checkpoint(str(tmp_path))
    assert read_spec(checkpoint, {"text_config": {"rope_theta": 9.0}}).layers[5].rope.theta == 9
    with pytest.raises(CheckpointError, match="are in text_config"):
        read_spec(checkpoint, {"rope_theta": 9.0})
