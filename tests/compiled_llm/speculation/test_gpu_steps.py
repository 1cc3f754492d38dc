"""Whatever the schedulers do, a GPU's inputs and penalty counts are those of the sequences."""

import random

import pytest

from compiled_llm import StructuredOutputsParams
from compiled_llm.engine.grammar import Grammar
from kv.specs import EVERY_TOKEN, PoolSize, Reach
from tests.support.fake_engines import greedy, is_idle, metric, tokens_of
from tests.support.interrupts import ctrl_c_after

pytest.importorskip("triton")

from tests.support import gpu_shadow

POOLS = [
    [PoolSize(12, 4)],
    [PoolSize(20, 4, (EVERY_TOKEN, Reach(5)))],
    [PoolSize(12, 4), PoolSize(14, None)],
    [PoolSize(14, None)],
]
RULES = [
    {},
    {"n": 2, "temperature": 0.5, "seed": 1},
    {"min_tokens": 3, "logprobs": 1},
    {"bad_words": ["aa", "bcd"]},
    {"ignore_eos": False, "structured_outputs": StructuredOutputsParams(regex="[a-d]{20}")},
]
INTERRUPTED = ("device_inputs", "host_inputs", "step_changes", "fused_draw", "histories")


@pytest.mark.parametrize("has_ranks", [False, True])
@pytest.mark.parametrize("kind", ["overlapped", "ngram", "draft_model"])
def test_random_requests_with_preemption_late_masks_and_ctrl_c(
    make_llm, draft_folder, monkeypatch, kind, has_ranks
):
    rng, is_ready = random.Random(0), Grammar.is_ready
    checked = gpu_shadow.install(monkeypatch, has_ranks)
    monkeypatch.setattr(Grammar, "is_ready", lambda own, at_least=0: is_ready(own, 60) and rng.random() < 0.8)
    method = {"ngram": {"method": "ngram"}, "draft_model": {"model": draft_folder}}.get(kind)
    for make_llm.pools, rules in [
        *((each, RULES) for each in POOLS),
        *((each, RULES[:2]) for each in POOLS[:3]),
    ]:
        limits = {"max_num_seqs": rng.randint(3, 5), "max_num_batched_tokens": rng.randint(6, 24)}
        llm = make_llm(method, async_scheduling=not method, max_model_len=40, **limits)
        prompts = [rng.choices([64, 65], k=rng.randint(1, 14)) for _ in range(8)]
        params = [
            greedy(rng.randint(4, 24), frequency_penalty=rng.choice([0, 0.1, 0.1]), **rng.choice(rules))
            for _ in prompts
        ]
        expected = tokens_of(llm.generate(prompts, params))
        checked["preemptions"] += metric(llm, "num_preemptions").value
        # These requests go on through the interrupts, with whatever each has left half done.
        outputs = []
        for prompt, own in zip(prompts, params, strict=True):
            llm.engine.add(llm.engine.requests.create({"prompt_token_ids": prompt}, own), outputs.append)
        for _ in range(10):
            with ctrl_c_after(rng.randint(1, 1500), INTERRUPTED):
                while llm.engine.has_requests:
                    llm.engine.step()
        while llm.engine.has_requests:
            llm.engine.step()
        assert sorted(tokens_of(outputs)) == sorted(expected) and is_idle(llm)
    assert checked["preemptions"] and checked["drafted" if method else "in_flight"] > 50
    assert method or (checked["sequels"] > 50 and checked["new_blocks"] > 20)
