import re

import numpy as np
import pyarrow as pa
import pytest

from compiled_llm.api import startup
from compiled_llm.replicas.data import GenerationStage
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import user


@pytest.fixture
def stage(tiny_llama, monkeypatch):
    monkeypatch.setattr(startup, "start_runner", scripted_runner)
    stage = GenerationStage(tiny_llama, {"temperature": 0}, optimization_level=0)
    yield stage
    stage.close()


def as_batch(**columns):
    """As Ray Data passes it."""
    return {name: pa.array(values).to_numpy(zero_copy_only=False) for name, values in columns.items()}


def test_each_kind_of_row_is_answered_in_order(stage):
    answered = stage(
        as_batch(
            id=[0, 1, 2],
            prompt=["SAYone|", None, None],
            messages=[None, user("SAYtwo|"), None],
            prompt_token_ids=[None, None, [1, 2, 3]],
            sampling_params=[None, {"max_tokens": 2}, {"ignore_eos": True}],
        )
    )
    assert list(answered["id"]) == [0, 1, 2]
    assert answered["generated_text"][:2] == ["one", "tw"]
    assert answered["finish_reason"] == ["stop", "length", "length"]
    assert (answered["num_input_tokens"][2], answered["num_generated_tokens"][2]) == (3, 16)
    assert answered["error"] == ["", "", ""]


def test_a_stage_logs_the_seed_that_it_draws(tiny_llama, monkeypatch, caplog):
    seeds = []
    monkeypatch.setattr(
        startup,
        "start_runner",
        lambda config: seeds.append(config.model_config.seed) or scripted_runner(config),
    )
    for options in ({}, {}, {"seed": 0}):
        GenerationStage(tiny_llama, optimization_level=0, load_format="dummy", **options).close()
    assert [*map(int, re.findall(r"--seed (\d+)", caplog.text)), 0] == seeds
    assert len(set(seeds)) == 3


def test_a_stage_takes_its_seed_from_a_nested_config(tiny_llama):
    stage = GenerationStage(tiny_llama, optimization_level=0, model_config={"seed": 4})
    stage.close()
    assert stage._llm.config.model_config.seed == 4


def test_a_bad_row_spoils_only_itself(stage):
    prompts = ["x" * 999, None, "a", "a", "SAYok|"]
    params = [None, None, {"top_p": 7.0}, {"n": 2, "temperature": 1}, None]
    answered = stage(as_batch(prompt=prompts, sampling_params=params))
    assert answered["generated_text"] == ["", "", "", "", "ok"]
    for error, cause in zip(
        answered["error"], ("max_model_len", "a row needs", "top_p", "n must"), strict=False
    ):
        assert cause in error


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": ["a"], "sampling_params": [{"max_token": 2}]},
        {"prompt": ["a"], "sampling_params": [{"temperature": "hot"}]},
        {"prompt": ["a"], "sampling_params": ["greedy"]},
        {"prompt": [7]},
        {"messages": ["Hi"]},
        {"messages": [[{"content": "Hi"}]]},
        {"prompt_token_ids": [7]},
        {"prompt_token_ids": [["a"]]},
    ],
    ids=str,
)
def test_a_row_of_the_wrong_shape_gets_an_error(stage, columns):
    answered = stage(as_batch(**columns))
    assert answered["finish_reason"] == ["error"] and answered["error"][0]


def test_a_dataset_without_prompts_is_refused(stage):
    with pytest.raises(ValueError, match=r"needs one of the columns .* has \('text',\)"):
        stage({"text": np.array(["a"])})
    with pytest.raises(ValueError, match="batch_format"):
        stage(pa.table({"prompt": ["a"]}))
