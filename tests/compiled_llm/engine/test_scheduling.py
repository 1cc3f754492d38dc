import collections
from unittest import mock

import pytest

from compiled_llm import RequestError, SamplingParams, StructuredOutputsParams
from compiled_llm.engine.grammar import Grammar
from compiled_llm.engine.scheduler import Scheduler
from kv.specs import PoolSize
from tests.support.fake_engines import greedy, is_idle, metric, reference, tokens_of


def step_sizes(llm):
    return [[item.num_tokens for item in step.sequences] for step in llm.runner.steps]


def test_a_fully_cached_prompt_still_computes_a_token(make_llm):
    llm, prompt = make_llm(), list(range(8))
    outputs = [llm.generate([prompt], greedy())[0] for _ in range(3)]
    assert tokens_of(outputs) == [reference(prompt)] * 3
    assert [output.num_cached_tokens for output in outputs] == [0, 4, 4]
    assert (metric(llm, "prefix_cache_hits").value, metric(llm, "prefix_cache_queries").value) == (8, 24)


def test_generated_tokens_are_cached_too_until_the_cache_is_reset(make_llm):
    llm = make_llm()
    follow_up = [1, 2, *llm.generate([1, 2], greedy(11))[0].outputs[0].token_ids]
    assert llm.generate(follow_up, greedy())[0].num_cached_tokens == 12
    assert llm.reset_prefix_cache()
    assert llm.generate(follow_up, greedy())[0].num_cached_tokens == 0


def test_nothing_is_cached_with_prefix_caching_off(make_llm):
    llm = make_llm(enable_prefix_caching=False)
    for params in (greedy(), greedy(), SamplingParams(n=2), SamplingParams(n=2)):
        assert llm.generate(list(range(9)), params)[0].num_cached_tokens == 0


def test_preempted_requests_with_a_shared_prefix_equal_solo_runs(make_llm):
    llm = make_llm(num_gpu_blocks_override=12, max_num_batched_tokens=7, max_num_seqs=7)
    prompts = [[*range(8), 100 + index] for index in range(16)]
    assert tokens_of(llm.generate(prompts, greedy(12))) == [reference(prompt, 12) for prompt in prompts]
    assert metric(llm, "num_preemptions").value > 0
    assert is_idle(llm)


def test_a_request_that_can_never_fit_is_refused_at_once(make_llm):
    llm = make_llm(num_gpu_blocks_override=4)
    for prompt, max_tokens in ((range(20), 1), (range(17), None), (range(10), 8)):
        with pytest.raises(RequestError, match="never fit the KV cache of 16 tokens"):
            llm.generate(list(prompt), greedy(max_tokens))
    assert not llm.runner.steps
    for max_tokens in (7, None):
        assert tokens_of(llm.generate(list(range(10)), greedy(max_tokens))) == [reference(range(10), 7)]


def test_output_ends_at_max_model_len(make_llm):
    llm = make_llm(max_model_len=64)
    completion = llm.generate(list(range(60)), greedy(20))[0].outputs[0]
    assert (completion.token_ids, completion.finish_reason) == (reference(range(60), 4), "length")
    assert max(len(item.block_tables[0]) for step in llm.runner.steps for item in step.sequences) == 16
    for length in (64, 65):
        with pytest.raises(RequestError, match=f"{length} tokens, but max_model_len is 64"):
            llm.generate(list(range(length)), greedy())


def test_requests_that_arrive_together_compute_their_common_prefix_once(make_llm):
    llm, prefix = make_llm(max_model_len=200), list(range(100))
    prompts = [[*prefix, 200 + index] for index in range(6)] + [[5, 6]]
    assert tokens_of(llm.generate(prompts, greedy(1))) == [reference(prompt, 1) for prompt in prompts]
    assert sum(map(sum, step_sizes(llm))) == 100 + 6 + 2
    assert is_idle(llm)


def test_a_long_prompt_is_chunked_beside_decodes(make_llm):
    llm = make_llm(max_num_batched_tokens=8, max_num_seqs=2)
    llm.generate([[1, 2], list(range(10, 28))], [greedy(4), greedy(1)])
    assert step_sizes(llm) == [[2, 6], [1, 7], [1, 5], [1]]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it(make_llm):
    llm = make_llm(enable_chunked_prefill=False, max_model_len=16, max_num_batched_tokens=16, max_num_seqs=2)
    llm.generate([list(range(10)), list(range(20, 30))], greedy(2))
    assert step_sizes(llm) == [[10], [1, 10], [1]]


def test_the_lowest_priority_value_runs_first(make_llm):
    llm = make_llm(scheduling_policy="priority", max_num_seqs=1)
    outputs = llm.generate([[1], [2], [3], [4]], greedy(1), priority=[5, -1, 5, 0])
    assert [step.sequences[0].token_ids for step in llm.runner.steps] == [[2], [4], [1], [3]]
    assert [output.prompt_token_ids for output in outputs] == [[1], [2], [3], [4]]


def test_the_least_important_request_is_preempted_even_if_it_came_first(make_llm):
    llm = make_llm(scheduling_policy="priority", num_gpu_blocks_override=5)
    background = llm.stream([1], greedy(16), priority=1)
    tokens = next(background).outputs[0].token_ids
    llm.generate([2], greedy(16))
    assert metric(llm, "num_preemptions").value == 1
    assert metric(llm, "request_success", finished_reason="length").value == 1
    assert tokens + [delta.outputs[0].token_ids[0] for delta in background] == reference([1], 16)


@pytest.mark.parametrize("caching", [True, False])
def test_n_outputs_share_the_prompts_blocks(make_llm, caching):
    llm, prompt = make_llm(enable_prefix_caching=caching), list(range(17))
    (output,) = llm.generate(prompt, SamplingParams(n=3, seed=5, max_tokens=4, ignore_eos=True))
    items = [item for step in llm.runner.steps for item in step.sequences]
    assert len({tuple(item.block_tables[0][:4]) for item in items}) == 1
    assert sum(item.num_tokens for item in items) == 16 + 3 * 4
    alone = [SamplingParams(seed=5 + index, max_tokens=4, ignore_eos=True) for index in range(3)]
    assert [each.token_ids for each in output.outputs] == tokens_of(llm.generate([prompt] * 3, alone))
    assert [each.index for each in output.outputs] == [0, 1, 2]


def with_slots(llm, count):
    if count:
        llm.runner.pools.append(PoolSize(count, None))
        llm.reset_prefix_cache()
    return llm


@pytest.mark.parametrize("slots", [0, 12], ids=["attention", "recurrent"])
def test_no_rule_makes_a_sequence_miss_a_step(make_llm, monkeypatch, slots):
    monkeypatch.setattr("compiled_llm.engine.grammar._PATIENCE", 60)
    llm, digits = with_slots(make_llm(), slots), StructuredOutputsParams(regex="[0-9]{30}")
    rules = [{}, {"presence_penalty": 1}, {"bad_words": ["ab"]}, {"structured_outputs": digits}]
    llm.generate([[1, 2]] * 4, [greedy(6, ignore_eos=rule is not rules[3], **rule) for rule in rules])
    assert [len(step.sequences) for step in llm.runner.steps] == [4] * 6
    later = [item.token_ids is None for step in llm.runner.steps[1:] for item in step.sequences]
    assert set(later) == {llm.runner.overlaps}


@pytest.mark.parametrize(("slots", "num_steps"), [(8, 9), (4, 17)])
def test_a_grammar_on_a_recurrent_model_needs_a_second_slot_to_run_in_every_step(
    make_llm, monkeypatch, slots, num_steps
):
    monkeypatch.setattr("compiled_llm.engine.grammar._PATIENCE", 60)
    params = greedy(9, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[0-9]{30}"))
    prompts, llm = [[1], [2], [3], [4]], with_slots(make_llm(enable_prefix_caching=False), slots)
    with mock.patch.object(Scheduler, "schedule", autospec=True, side_effect=Scheduler.schedule) as schedule:
        actual = tokens_of(llm.generate(prompts, params))
    assert schedule.call_count == (num_steps + 1 if llm.runner.overlaps else 9)
    assert actual == tokens_of(make_llm().generate(prompts, params))


@pytest.mark.parametrize("slots", [0, 8], ids=["attention", "recurrent"])
def test_a_late_mask_costs_only_its_own_sequence_a_step(make_llm, monkeypatch, slots):
    params = [
        greedy(12),
        greedy(8, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="([0-9][a-z]){9}")),
    ]
    expected, llm = tokens_of(make_llm().generate([[1, 2], [3]], params)), with_slots(make_llm(), slots)
    asked, is_ready = collections.Counter(), Grammar.is_ready

    def late_twice_for_each_odd_token(grammar, at_least=0.0):
        asked[count := len(grammar._token_ids)] += not at_least
        return is_ready(grammar, 60) and bool(at_least or count % 2 == 0 or asked[count] > 2)

    monkeypatch.setattr(Grammar, "is_ready", late_twice_for_each_odd_token)
    assert tokens_of(llm.generate([[1, 2], [3]], params)) == expected
    assert all(step.sequences[0].sequence_id == 0 for step in llm.runner.steps[:12])
    assert not all(len(step.sequences) == 2 for step in llm.runner.steps[:8])
