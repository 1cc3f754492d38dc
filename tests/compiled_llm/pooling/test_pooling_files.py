"""What is read from a checkpoint's files, before any model is built."""

import json

import pytest

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import ModelConfig
from model_executor.models.pooling.detection import find_pooling

MODULES = [{"path": "", "type": "sentence_transformers.models.Transformer"}]


def found(folder, config, files):
    files = {"config.json": {"model_type": "bert", "architectures": ["BertModel"]} | config} | files
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return find_pooling(Checkpoint(str(folder)), ModelConfig(model=str(folder)))


@pytest.mark.parametrize(
    ("labels", "problem", "activation"),
    [
        (1, None, "identity"),
        (3, None, "softmax"),
        (3, "multi_label_classification", "sigmoid"),
        (3, "regression", "identity"),
    ],
)
def test_a_saved_identity_leaves_several_labels_to_the_problem_type(tmp_path, labels, problem, activation):
    config = {
        "architectures": ["BertForSequenceClassification"],
        "num_labels": labels,
        "problem_type": problem,
        "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"},
    }
    assert found(tmp_path, config, {}).activation == activation


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("albert", {"max_seq_length": 7}),
        ("bert", {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 7, "padding_side": "left"}}),
        ("bert", {"processing_kwargs": {"text": {"max_length": 7, "truncation": True}}}),
    ],
)
def test_the_length_is_found_wherever_it_is_saved(tmp_path, family, values):
    assert (
        found(tmp_path, {}, {"modules.json": MODULES, f"sentence_{family}_config.json": values}).length == 7
    )


@pytest.mark.parametrize(
    "values",
    [
        {"config_args": {"is_causal": False}},
        {"processor_kwargs": {"add_eos_token": True}},
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
    ],
)
def test_arguments_that_would_change_the_result_are_refused(tmp_path, values):
    with pytest.raises(CheckpointError, match="for Transformers is not supported"):
        found(tmp_path, {}, {"modules.json": MODULES, "sentence_bert_config.json": values})
