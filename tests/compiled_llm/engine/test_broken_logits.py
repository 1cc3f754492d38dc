"""Logits that define no distribution end their own request, and no other."""

import numpy as np
import pytest

from compiled_llm.requests.outputs import LOGITS_NOT_FINITE, NO_TOKEN_LEFT
from tests.support.engines import start
from tests.support.fake_engines import VOCAB, greedy, is_idle, reference, tokens_of
from tests.support.fake_runner import logits_after
from tests.support.marks import slow

PROMPT = list(range(10, 21))
FAULTS = [(7, np.nan), (7, np.inf), (slice(None), -np.inf)]


def break_at(runner, length, where=7, value=np.nan):
    """Spoils the logits after so many tokens of the sequence that begins as PROMPT does."""

    def logits(context):
        row = logits_after(context, VOCAB)
        if (context[0], len(context)) == (PROMPT[0], length):
            row[where] = value
        return row

    runner.logits_after = logits


def end_of(output):
    (completion,) = output.outputs
    return completion.token_ids, completion.finish_reason, completion.stop_reason


def test_the_request_keeps_its_earlier_tokens_and_leaves_nothing_in_the_cache(make_llm):
    llm = make_llm(max_num_batched_tokens=8, max_num_seqs=2)
    kinds = [{}, {"temperature": 1, "top_p": 0.9, "seed": 0, "logprobs": 2}, {"allowed_token_ids": [1, 2]}]
    for params in (greedy(**kind) for kind in kinds):
        break_at(llm.runner, None)
        expected = llm.generate(PROMPT, params)[0].outputs[0].token_ids
        for fault in FAULTS:
            for count in (0, 3):
                break_at(llm.runner, len(PROMPT) + count, *fault)
                broken, other = llm.generate([PROMPT, [1]], [params, greedy()])
                assert end_of(broken) == (expected[:count], "error", LOGITS_NOT_FINITE)
                assert len(broken.outputs[0].logprobs or []) == (count if params.logprobs else 0)
                assert end_of(other) == (reference([1]), "length", None)
                assert llm.generate(PROMPT, greedy(1))[0].num_cached_tokens == 0
    assert is_idle(llm)


def test_no_prompt_token_is_scored_with_them(make_llm):
    llm = make_llm(max_num_batched_tokens=4, max_num_seqs=2)
    for fault in FAULTS:
        for length, num_scored in ((6, 4), (10, 8)):
            break_at(llm.runner, length, *fault)
            (output,) = llm.stream(PROMPT, greedy(prompt_logprobs=0))
            assert end_of(output) == ([], "error", LOGITS_NOT_FINITE)
            assert [list(entry) for entry in output.prompt_logprobs[1:]] == [
                [x] for x in PROMPT[1:][:num_scored]
            ]


def test_a_request_that_spoils_its_own_logits_is_told_so(make_llm):
    (output,) = make_llm().generate(PROMPT, greedy(repetition_penalty=1e-44))
    assert end_of(output) == ([], "error", NO_TOKEN_LEFT)


@pytest.mark.parametrize("level", [0, slow(2)])
def test_a_real_model_reuses_blocks_that_held_nan(tiny_llama, level):
    prompt = list(range(10, 50))
    with start(
        tiny_llama, optimization_level=level, num_gpu_blocks_override=32, async_scheduling=True
    ) as llm:
        stream = llm.stream(prompt, greedy())
        first = next(stream)
        for cache in llm.engine.runner.caches:
            cache.fill_(np.nan)
        *sound, last = first, *stream
        assert end_of(last) == ([], "error", LOGITS_NOT_FINITE)
        (again,) = llm.generate(prompt, greedy())
        assert (end_of(again)[1], again.num_cached_tokens) == ("length", 0)
        assert [[token_id] for token_id in end_of(again)[0][: len(sound)]] == tokens_of(sound)
