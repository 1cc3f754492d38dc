"""A draft model's embedding may be padded to another size than the target's."""

import pytest

from compiled_llm import StructuredOutputsParams
from compiled_llm.api import startup
from tests.support.checkpoints import edited_copy
from tests.support.fake_engines import greedy, metric, tokens_of
from tests.support.fake_runner import FakeRunner, logits_after

PROMPTS = [[64, 65, 300, 66, 299, 64], [65, 66] * 4]
OPTIONS = [
    {},
    {"logit_bias": {300: 14.0, 65: 1.0}, "repetition_penalty": 1.2, "frequency_penalty": 0.2},
    {"allowed_token_ids": [299, 300]},
    {"allowed_token_ids": [64, 65, 300], "min_tokens": 9, "stop_token_ids": [300]},
    {"ignore_eos": False, "structured_outputs": StructuredOutputsParams(regex="[a-d]{20}")},
]


@pytest.mark.parametrize("size", [260, 340])
def test_the_output_is_unchanged(make_llm, tiny_llama, tmp_path, monkeypatch, size):
    folder = edited_copy(tiny_llama, tmp_path, config=lambda values: values | {"vocab_size": size})
    start_target = startup.start_runner

    def guess(context):
        logits = logits_after(context[-1:], size)
        logits[64:68] += 12
        logits[-1] += 30 * (len(context) % 5 == 0)
        return logits

    def start_runner(config):
        if config.model_config.model != folder:
            return start_target(config)
        runner = FakeRunner(256, config.cache_config.block_size, size)
        runner.logits_after = guess
        return runner

    monkeypatch.setattr(startup, "start_runner", start_runner)
    plain, llm = make_llm(), make_llm({"model": folder})
    for params in (greedy(24, **options) for options in OPTIONS):
        assert tokens_of(llm.generate(PROMPTS, params)) == tokens_of(plain.generate(PROMPTS, params))
    assert metric(llm, "spec_decode_num_accepted_tokens").value > 0
