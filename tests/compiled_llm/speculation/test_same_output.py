"""Whatever is drafted, and whatever a request asks for, its output is that of an engine without drafts."""

import collections
import itertools
import random

import numpy as np
import pytest

from compiled_llm import SamplingParams, StructuredOutputsParams
from kv.specs import EVERY_TOKEN, PoolSize, Reach
from tests.support import engines
from tests.support.adapters import LORA, save_adapter
from tests.support.fake_engines import EOS, greedy, is_idle, metric, script, tokens_of

PROMPTS = ["abcabcabd", "dd", "abcabcabd and more", "cabbage " * 5]


def counts(llm):
    return [metric(llm, f"spec_decode_num_{name}_tokens").value for name in ("accepted", "draft")]


def completions(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 0.7, "top_k": 3, "top_p": 0.95, "min_p": 0.01, "seed": 3, "n": 3, "logprobs": 0},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.3},
        {"logit_bias": {65: 2.0}, "allowed_token_ids": [64, 65, 66]},
        {"bad_words": ["aaaaa", "bbbb", "cdcdc", "dcd", "bdbdb", "acaca", "cccc", "ababa"]},
        {"min_tokens": 21, "ignore_eos": False, "logit_bias": {EOS: 15.0}},
        {"min_tokens": 19, "stop_token_ids": [65, 66], "logprobs": 1},
        {"min_tokens": 19, "stop": ["aa", "bb", "cc", "dd", "ab", "ca", "db"], "logprobs": 1},
        {"ignore_eos": False, "structured_outputs": StructuredOutputsParams(regex="([a-d]{7}-){3}[ab]{5}")},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_every_sampling_option(make_llm, method, options):
    plain, llm, params = make_llm(), make_llm(method), greedy(40, **options)
    assert completions(llm.generate(PROMPTS, params)) == completions(plain.generate(PROMPTS, params))
    accepted, drafted = counts(llm)
    assert 0 < accepted < drafted
    assert metric(llm, "generation_tokens").value == metric(plain, "generation_tokens").value
    assert is_idle(llm)


def test_logits_that_are_not_finite_count_only_where_the_output_leads(make_llm, method):
    llm = make_llm(method)
    (expected,) = tokens_of(make_llm().generate(PROMPTS[0], greedy(40)))
    target = getattr(llm.runner, "target", llm.runner)
    model, start = target.logits_after, len(PROMPTS[0])

    def broken_off_the_path(context):
        output = list(context[start:])
        return model(context) * (1 if output == expected[: len(output)] and len(output) < count else np.nan)

    target.logits_after = broken_off_the_path
    for count in range(30, 35):
        (completion,) = llm.generate(PROMPTS[0], greedy(40))[0].outputs
        assert (completion.token_ids, completion.finish_reason) == (expected[:count], "error")
    accepted, drafted = counts(llm)
    assert 0 < accepted < drafted and is_idle(llm)


@pytest.mark.parametrize("budget", [7, 64])
@pytest.mark.parametrize(
    "pools",
    [None, [PoolSize(30, 4, (EVERY_TOKEN, Reach(5)))], [PoolSize(20, 4), PoolSize(14, None)]],
    ids=["attention", "windows", "hybrid"],
)
def test_preemption_chunks_and_prefix_hits(make_llm, method, budget, pools):
    make_llm.pools = pools
    prompts = [f"abcabcab{letter}" for letter in "abcdefgh"]
    llm = make_llm(method, num_gpu_blocks_override=20, max_num_batched_tokens=budget, max_num_seqs=5)
    plain = make_llm()
    for _ in range(2):
        outputs = llm.generate(prompts, greedy(30))
        assert tokens_of(outputs) == tokens_of(plain.generate(prompts, greedy(30)))
        # The fake runner refuses a cached block that holds anything but the prompt's own tokens.
        prompts = [output.prompt_token_ids + output.outputs[0].token_ids[:20] for output in outputs[::-1]]
    assert max(sum(item.num_tokens for item in step.sequences) for step in llm.runner.steps) <= budget
    assert metric(llm, "num_preemptions").value and metric(llm, "prefix_cache_hits").value
    assert counts(llm)[0] and is_idle(llm)


def test_rejected_tokens_never_enter_the_prefix_cache(make_llm, method):
    llm = make_llm(method, block_size=1)
    (output,) = llm.generate("abcabcabd", greedy(100))
    accepted, drafted = counts(llm)
    assert accepted < drafted
    cached = llm._engine._scheduler.blocks.pools[0].prefix_cache._block_of
    tokens = tuple(output.prompt_token_ids + output.outputs[0].token_ids)
    assert [llm.runner.memory[0, block, 0][1] for block in cached.values()] == [
        tokens[:end] for end in range(1, len(tokens))
    ]


@pytest.mark.parametrize("limits", [{"max_model_len": 40}, {"num_gpu_blocks_override": 10}])
def test_a_draft_stays_within_the_model_and_the_pool(make_llm, method, limits):
    llm, params = make_llm(method, **limits), greedy(None)
    outputs = llm.generate("abcabcabd", params)
    assert completions(outputs) == completions(make_llm(**limits).generate("abcabcabd", params))
    assert outputs[0].outputs[0].finish_reason == "length" and counts(llm)[0]
    assert max(item.start for step in llm.runner.steps for item in step.sequences) < 40


def test_a_stream_stops_at_a_string_in_the_middle_of_a_draft(make_llm):
    llm, text = make_llm({"method": "ngram"}), "the quick brown fox jumps over the lazy dog"
    token_ids = llm._engine.requests.tokenizer_for("test").encode(text)
    script(llm, token_ids, token_ids)
    deltas = [output.outputs[0] for output in llm.stream(text, greedy(60, stop="x ju", logprobs=0))]
    assert "".join(delta.text for delta in deltas) == "the quick brown fo"
    assert [token for delta in deltas for token in delta.token_ids] == token_ids[:22]
    assert [len(delta.logprobs) for delta in deltas] == [len(delta.token_ids) for delta in deltas]
    assert metric(llm, "generation_tokens").value == 22 < len(deltas) + counts(llm)[0]


def test_closing_a_stream_frees_the_blocks_of_both_models(make_llm, draft_folder):
    llm = make_llm({"model": draft_folder})
    stream = llm.stream(PROMPTS, greedy(200))
    list(itertools.islice(stream, 20))
    pool = llm._engine._scheduler._drafter._blocks.pools[0]
    assert pool.num_free < pool.size.num_blocks
    stream.close()
    assert is_idle(llm) and pool.num_free == pool.size.num_blocks


def test_unseeded_samples_follow_the_targets_distribution(make_llm, method):
    """Chi-squared over all 27 continuations, against the probabilities that the logits define."""
    letters, samples = [64, 65, 66], 1500
    llm, prompt = make_llm(method, seed=1, max_num_seqs=8), [64, 65, 66, 64, 64, 66, 65, 65, 64, 66, 66]

    def logits_after(context):
        logits = np.full(llm.runner.vocab_size, -np.inf, dtype=np.float32)
        if len(context) <= len(prompt):
            logits[64] = 0
        else:
            logits[letters] = np.roll([1.0, 0.3, 0.0], context[-1] + 2 * context[-2])
        return logits

    for name in ("target", "draft"):
        getattr(llm.runner, name, llm.runner).logits_after = logits_after
    outputs = llm.generate([prompt] * samples, SamplingParams(temperature=0.8, max_tokens=4), use_tqdm=False)
    seen = collections.Counter(tuple(tokens[1:]) for tokens in tokens_of(outputs))
    statistic = 0.0
    for tail in itertools.product(letters, repeat=3):
        expected = samples
        for index, token in enumerate(tail):
            weights = np.exp(logits_after((*prompt, 64, *tail[:index])) / 0.8)
            expected *= weights[token] / weights.sum()
        statistic += (seen[tail] - expected) ** 2 / expected
    assert statistic < 54.05  # the 99.9th percentile with 26 degrees of freedom
    accepted, drafted = counts(llm)
    assert min(accepted, drafted - accepted) > 100


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 2])
def test_a_real_model_in_fp32(tiny_llama, method, fixed_costs, level):
    prompts, params = (
        ["abc abc abc abc", "hello"],
        [greedy(48, logprobs=1), greedy(48, temperature=0.2, seed=1)],
    )
    with engines.start(tiny_llama, optimization_level=level) as plain:
        expected = plain.generate(prompts, params)
    with engines.start(tiny_llama, optimization_level=level, speculative_config=method) as llm:
        outputs = llm.generate(prompts, params)
        assert tokens_of(outputs) == tokens_of(expected)
        scores = [each[0].outputs[0].cumulative_logprob for each in (outputs, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=0 if level else 1e-3)
        assert counts(llm)[0] > 0
        assert llm.verify().passed


def test_adapters_and_sleep_with_a_draft_model(tiny_llama, fixed_costs, tmp_path):
    options = {"optimization_level": 0, **LORA}
    prompts, loras = ["abc abc abc"] * 2, [save_adapter(tiny_llama, tmp_path / "adapter"), None]
    with engines.start(tiny_llama, **options) as plain:
        expected = tokens_of(plain.generate(prompts, greedy(24), lora_request=loras))
    assert expected[0] != expected[1]
    with engines.start(tiny_llama, speculative_config={"model": tiny_llama}, **options) as llm:
        assert tokens_of(llm.generate(prompts, greedy(24), lora_request=loras)) == expected
        accepted, drafted = counts(llm)
        assert 0 < accepted < drafted
        llm.sleep(2)
        llm.wake_up()
        llm.reload_weights()
        # The draft is the base model, so it is always right if it woke with its weights.
        assert tokens_of(llm.generate(prompts[1], greedy(24))) == expected[1:]
        assert counts(llm)[0] - accepted == counts(llm)[1] - drafted > 0


def test_random_limits_and_requests(make_llm, method):
    rng = random.Random(0)
    for _ in range(12):
        seqs = rng.randint(1, 6)
        limits = {
            "max_num_seqs": seqs,
            "max_num_batched_tokens": rng.randint(seqs, 24),
            "num_gpu_blocks_override": rng.randint(11, 24),
            "enable_prefix_caching": rng.random() < 0.7,
        }
        prompts = [rng.choices([64, 65], k=rng.randint(1, 14)) for _ in range(6)]
        params = [
            greedy(rng.randint(1, 30), temperature=0.5, seed=1, n=rng.randint(1, 2), stop=["dcb"])
            for _ in prompts
        ]
        llm = make_llm(method, **limits)
        assert completions(llm.generate(prompts, params)) == completions(make_llm().generate(prompts, params))
        assert is_idle(llm)
        assert (
            max(len(step.sequences) for step in llm.runner.steps) <= llm.config.runner_config().max_num_seqs
        )
