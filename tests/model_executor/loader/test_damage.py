"""A checkpoint that is ambiguous or damaged is resolved by its index, or refused by name."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_executor.checkpoint import CheckpointError
from tests.support.checkpoints import edited_copy
from tests.support.oracle import assert_float32_promise, generate, random_prompts
from tests.support.variants import assert_same_model, start

NORM, UP, BIAS = (
    "model.norm.weight",
    "model.layers.1.mlp.up_proj.weight",
    "model.layers.1.mlp.up_proj.bias",
)


def sharded(source, folder, norm_in, index_says):
    """Shard b has every other tensor, and the true norm. Any other shard's is wrong."""
    single = Path(edited_copy(source, folder), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(single).items()}
    single.unlink()
    norm = tensors.pop(NORM)
    shards = {"a": {UP: tensors.pop(UP)}, "b": tensors, "c": {BIAS: tensors.pop(BIAS)}}
    index = {name: shard for shard in shards for name in shards[shard]}
    for shard, held in shards.items():
        save_file(
            held | ({NORM: norm if shard == "b" else -norm} if shard in norm_in else {}), folder / shard
        )
    index |= {NORM: index_says} if index_says else {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return str(folder)


def with_value(source, folder, name, value):
    def edit(tensors):
        tensors[name] = tensors[name].clone()
        tensors[name].view(-1)[-2] = value
        return tensors

    return edited_copy(source, folder, tensors=edit)


def test_the_index_chooses_among_shards(checkpoint, tmp_path):
    assert_same_model(sharded(checkpoint("llama"), tmp_path, "abc", "b"), checkpoint("llama"), lengths=[5])


@pytest.mark.parametrize(
    ("norm_in", "index_says", "message"),
    [("ab", None, "is stored twice"), ("b", "a", "in a, but it is in b"), ("", "a", "lack the tensor")],
)
def test_an_index_that_does_not_settle_it_is_refused(checkpoint, tmp_path, norm_in, index_says, message):
    with pytest.raises(CheckpointError, match=message) as refusal:
        start(sharded(checkpoint("llama"), tmp_path, norm_in, index_says))
    assert NORM in str(refusal.value)


@pytest.mark.parametrize("named", [False, True])
def test_a_single_file_beside_an_index_is_chosen_as_transformers_chooses(checkpoint, tmp_path, named):
    sharded(checkpoint("llama"), tmp_path, "b", "b")
    chosen = {"transformers_weights": "model.safetensors.index.json"} if named else {}
    model = edited_copy(checkpoint("llama"), tmp_path, lambda x: x | chosen, lambda x: x | {UP: -x[UP]})
    assert_same_model(model, checkpoint("llama") if named else model, lengths=[5])


def test_a_tensor_under_two_prefixes_is_refused(checkpoint, tmp_path):
    model = edited_copy(checkpoint("llama"), tmp_path, tensors=lambda x: x | {"norm.weight": -x[NORM]})
    with pytest.raises(CheckpointError, match=r"stored twice, as model\.norm\.weight and norm\.weight"):
        start(model)


def test_experts_both_stacked_and_apart_are_refused(checkpoint, tmp_path):
    stacks = {
        "model.layers.1.mlp.experts.gate_up_proj": torch.zeros(7, 88, 72),
        "model.layers.1.mlp.experts.down_proj": torch.zeros(7, 72, 44),
    }
    with pytest.raises(CheckpointError, match=r"experts\.0\.down_proj\.weight is stored twice"):
        start(edited_copy(checkpoint("qwen3_moe"), tmp_path, tensors=lambda x: x | stacks))


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        (UP, torch.nan, {}, "NaN or infinity"),
        (NORM, -torch.inf, {}, "NaN or infinity"),
        (BIAS, torch.inf, {}, "NaN or infinity"),
        (UP, -(2.0**17), {"dtype": "float16"}, "-131072, but .* ends at 65504"),
        ("model.embed_tokens.weight", 2.0**17, {"dtype": "float16"}, "131072, but"),
        (UP, 2.0**24, {"quantization": "int8"}, "1.67772e.07, but"),
        (UP, 2.0**20, {"quantization": "int4"}, "1.04858e.06, but"),
    ],
)
def test_weights_that_are_or_would_become_infinite_are_refused(
    checkpoint, tmp_path, name, value, options, message
):
    with pytest.raises(CheckpointError, match=f"{name} in .* holds {message}"):
        start(with_value(checkpoint("llama"), tmp_path, name, value), **options)


def test_new_weights_that_are_not_finite_change_nothing(checkpoint, tmp_path):
    original = checkpoint("llama")
    other = edited_copy(original, tmp_path / "other", tensors=lambda x: {name: -x[name] for name in x})
    with start(original) as llm:
        with pytest.raises(CheckpointError, match="holds NaN"):
            llm.reload_weights(with_value(other, tmp_path / "spoilt", NORM, torch.nan))
        assert_float32_promise(original, generate(llm, random_prompts([5]), 2))
    with start(original, dtype="float16") as llm, pytest.raises(ValueError, match="ends at 65504"):
        llm.update_weights({UP: torch.full((106, 72), 1e5)})
