import copy
import math
import pickle

import numpy as np
import pytest

from compiled_llm import SamplingParams


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", [0, 16385, 1.0, True]),
        ("temperature", [-0.1, 2.1, math.nan, "1"]),
        ("top_p", [-0.1, 1.1]),
        ("top_k", [-2, 1.5]),
        ("min_p", [-0.1, 1.1]),
        ("seed", ["1", 2**64]),
        ("presence_penalty", [2.1]),
        ("frequency_penalty", [-2.1]),
        ("repetition_penalty", [0, math.inf]),
        ("max_tokens", [0]),
        ("min_tokens", [-1, 17]),
        ("stop", ["", [""], [1], 1]),
        ("stop_token_ids", [1, ["1"]]),
        ("bad_words", [[""]]),
        ("allowed_token_ids", [[]]),
        ("logit_bias", [[1], {1: math.nan}, {"a": 1}]),
        ("logprobs", [-2, True]),
        ("prompt_logprobs", [-2]),
        ("ignore_eos", ["false"]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: value})


def test_bad_combinations_are_refused():
    with pytest.raises(ValueError, match="n must be 1 at temperature 0"):
        SamplingParams(n=2, temperature=0)
    with pytest.raises(ValueError, match="detokenize=True"):
        SamplingParams(stop="a", detokenize=False)


def test_a_misspelt_name_gets_the_right_one():
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        SamplingParams(max_new_tokens=5)
    with pytest.raises(ValueError, match="did you mean 'temperature'"):
        SamplingParams().temprature = 0


def test_values_are_normalised():
    params = SamplingParams(
        temperature=1e-5, seed=-1, stop="a,b", logit_bias={"3": -math.inf}, top_k=np.int64(4)
    )
    assert (params.temperature, params.seed, params.stop) == (0.01, None, ["a,b"])
    assert params.logit_bias == {3: -100} and type(params.top_k) is int
    assert SamplingParams(temperature=0, top_k=5, top_p=0.5, min_p=0.1) == SamplingParams(temperature=0)


def test_a_clone_is_independent_and_checked():
    params = SamplingParams(stop=["a"])
    assert copy.deepcopy(params) == pickle.loads(pickle.dumps(params)) == params
    clone = params.clone()
    params.stop.append("")
    assert clone.stop == ["a"]
    with pytest.raises(ValueError, match="stop"):
        params.clone()
