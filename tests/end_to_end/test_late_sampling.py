"""Rules that read the last token give the same replies whether or not steps overlap, on real models."""

import collections

import pytest

from compiled_llm import SamplingParams, StructuredOutputsParams
from compiled_llm.engine.grammar import Grammar
from tests.support import zoo
from tests.support.checkpoints import save_byte_tokenizer
from tests.support.engines import start

PROMPTS = [[5, 6, 7], list(range(30, 44)), [9]]
GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 0}
# The byte tokenizer's ids of "a" to "z".
LETTERS = {"allowed_token_ids": list(range(64, 90))}
PATTERN = {"structured_outputs": StructuredOutputsParams(regex="([0-9][a-z]){9}"), "presence_penalty": 0.5}


def make_some_masks_late(monkeypatch):
    asked, is_ready = collections.Counter(), Grammar.is_ready

    def late_once_for_each_odd_token(grammar, at_least=0.0):
        asked[count := len(grammar._token_ids)] += not at_least
        return is_ready(grammar, 60) and bool(at_least or count % 2 == 0 or asked[count] > 1)

    monkeypatch.setattr(Grammar, "is_ready", late_once_for_each_odd_token)


def replies(llm, rules):
    params = [SamplingParams(**GREEDY, **rule) for rule in rules]
    return [each.outputs[0] for each in llm.generate(PROMPTS[: len(rules)], params, use_tqdm=False)]


@pytest.mark.parametrize("model_type", ["lfm2", "llama"], ids=["recurrent", "attention"])
def test_a_grammar_and_a_long_bad_word_see_the_token_in_flight(tmp_path, monkeypatch, model_type):
    model = zoo.save(tmp_path, model_type)
    save_byte_tokenizer(tmp_path)
    options = {"optimization_level": 0, "max_model_len": 64, "num_gpu_blocks_override": 16}
    with start(model, async_scheduling=False, **options) as llm:
        bad_word = replies(llm, [LETTERS])[0].text[4:7]
        rules = [{**LETTERS, "bad_words": [bad_word]}, PATTERN, {**LETTERS, "repetition_penalty": 1.5}]
        expected = replies(llm, rules)
    assert len(bad_word) == 3 and bad_word not in expected[0].text

    make_some_masks_late(monkeypatch)
    with start(model, async_scheduling=True, **options) as llm:
        for actual, wanted in zip(replies(llm, rules), expected, strict=True):
            assert actual.token_ids == wanted.token_ids
            assert actual.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)
