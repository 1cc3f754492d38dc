"""Drafts are as long as pays."""

import random

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from compilation.report import CompileReport
from compiled_llm.server.metrics import EngineCollector
from compiled_llm.speculation.acceptance import Acceptance
from compiled_llm.speculation.costs import StepCosts
from compiled_llm.speculation.ngram import Lookup
from tests.support.fake_engines import VOCAB, greedy, metric, script
from tests.support.fake_runner import logits_after

TEXT = list(range(120))


def drafted(llm):
    return metric(llm, "spec_decode_num_draft_tokens").value


def quoting(make_llm, **keys):
    llm = make_llm({"method": "ngram", **keys})
    script(llm, TEXT, TEXT)
    return llm


def test_a_quotation_is_drafted_up_to_the_limit_and_counted(make_llm):
    llm = quoting(make_llm, num_speculative_tokens=4)
    prompt = TEXT + TEXT[:10]
    script(llm, prompt, TEXT[10:])
    llm.generate(prompt, greedy(101))
    assert len(llm.runner.steps) == 21
    names = ["num_drafts", "num_draft_tokens", "num_accepted_tokens"]
    assert [metric(llm, f"spec_decode_{name}").value for name in names] == [20, 80, 80]
    assert metric(llm, "spec_decode_num_accepted_tokens_per_pos").values == [20] * 4

    llm.compile_report, registry = CompileReport, CollectorRegistry()
    registry.register(EngineCollector(llm, "m"))
    labels = {"model_name": "m", "engine": "0", "position": "3"}
    assert (
        registry.get_sample_value("compiled_llm:spec_decode_num_accepted_tokens_per_pos_total", labels) == 20
    )


def test_drafts_grow_with_acceptance_and_shrink_with_load(make_llm, fixed_costs):
    fixed_costs(6.0)
    longest = []
    for batch in (1, 3, 16):
        llm = quoting(make_llm)
        llm.generate([TEXT] * batch, greedy(12 if batch == 16 else 100, n=1))
        rows = [len(step.sequences) // batch - 1 for step in llm.runner.steps if step.sequences[0].start]
        longest.append(max(rows))
        if batch == 1:
            assert 0 < rows[1] < max(rows)
    assert longest[0] > 6 > longest[1] > longest[2] == 0


def test_a_batch_in_which_only_sure_guesses_would_pay_gets_none(make_llm, fixed_costs):
    fixed_costs(9.0)
    llm = quoting(make_llm)
    llm.generate(TEXT, greedy(100))  # teaches the engine that quotations go on
    before = drafted(llm)
    llm.generate([TEXT] * 16, greedy(30))
    assert drafted(llm) == before > 0


def test_disable_by_batch_size(make_llm):
    llm = quoting(make_llm, disable_by_batch_size=2)
    llm.generate([TEXT[:40]] * 2, greedy(20))
    assert drafted(llm) == 0
    llm.generate(TEXT, greedy(20))
    assert drafted(llm) > 0


def test_lookups_that_keep_failing_are_no_longer_drafted(make_llm):
    llm = make_llm({"method": "ngram"})
    # Every pair of these tokens recurs, and what follows it is random.
    llm.runner.logits_after = lambda context: logits_after(context, VOCAB) + 99 * (np.arange(VOCAB) < 16)
    llm.generate(random.Random(0).choices(range(16), k=200), greedy(150))
    assert 0 < drafted(llm) < 75


def test_a_draft_model_takes_one_step_for_each_guess(make_llm, draft_folder):
    llm = make_llm({"model": draft_folder, "num_speculative_tokens": 4})
    for runner in (llm.runner.target, llm.runner.draft):
        runner.logits_after = lambda context: 20 * np.eye(VOCAB, dtype=np.float32)[len(context)]
    llm.generate(TEXT[:10], greedy(51))
    assert [step.sequences[0].num_tokens for step in llm.runner.draft.steps] == [11, 1, 1, 1] + [
        2,
        1,
        1,
        1,
    ] * 9
    assert len(llm.runner.steps) == 11


def test_a_draft_model_stops_where_it_is_unsure(make_llm, draft_folder):
    llm = make_llm({"model": draft_folder})
    sure = 20 * np.eye(VOCAB, dtype=np.float32)
    llm.runner.target.logits_after = lambda context: sure[len(context)]
    llm.runner.draft.logits_after = lambda context: sure[len(context)] if len(context) % 4 else sure[0] / 99
    llm.generate(TEXT[:4], greedy(201))
    assert metric(llm, "spec_decode_num_accepted_tokens").value == 150
    assert len(llm.runner.draft.steps) < 210  # and not 8 for each of the 50 drafts


def test_a_useless_draft_model_is_only_tried_now_and_then(make_llm, draft_folder):
    llm = make_llm({"model": draft_folder})
    llm.runner.draft.logits_after = lambda context: np.eye(VOCAB, dtype=np.float32)[0]
    llm.generate("ab", greedy(350))
    starts = [step.sequences[0].start + step.sequences[0].num_tokens for step in llm.runner.draft.steps]
    assert len(starts) < 35 and max(starts) > 200


def test_a_draft_model_rests_under_load_and_for_a_short_answer_to_a_long_prompt(
    make_llm, draft_folder, fixed_costs
):
    fixed_costs(6.0)
    llm = make_llm({"model": draft_folder})
    llm.generate(["abc"] * 16, greedy(20))
    llm.generate(TEXT * 3, greedy(5))
    assert llm.runner.draft.steps == []


def test_a_sequence_outgrows_the_draft_model(make_llm, draft_folder):
    llm = make_llm({"model": draft_folder, "max_model_len": 20})
    (output,) = llm.generate("abc", greedy(40))
    assert len(output.outputs[0].token_ids) == 40
    assert (
        15 < max(item.start + item.num_tokens for s in llm.runner.draft.steps for item in s.sequences) <= 20
    )


def test_the_lookup_prefers_the_longest_match_then_the_latest():
    def guesses(token_ids):
        lookup = Lookup(range(2, 4), Acceptance([0.5] * 8))
        return [lookup.guess(token_ids, index) for index in range(3)] if lookup.advance(token_ids) else None

    assert guesses([1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3]) == [7, 8, 2]
    assert guesses([2, 3, 7, 2, 3, 8, 9, 2, 3]) == [8, 9, 2]
    assert guesses([4, 5, 4, 5]) == [4, 5, 4]
    assert guesses([1, 2, 3, 2]) is None


def test_the_lookup_reads_no_more_of_a_long_sequence_than_of_a_short_one():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    def reads(length):
        token_ids, lookup = Counted(range(length)), Lookup(range(2, 6), Acceptance([0.5] * 8))
        lookup.advance(token_ids)
        token_ids.append(length)
        token_ids.reads = 0
        lookup.advance(token_ids)
        return token_ids.reads

    assert reads(5000) == reads(50) > 0


@pytest.mark.parametrize("knee", [3.0, 6.0, 17.0])
def test_costs_are_learnt_through_drift_and_outliers(knee):
    costs, truth, rng = StepCosts("cpu"), StepCosts("cpu"), random.Random(0)
    truth.knee = knee
    for step in range(150):
        rows, speed = rng.randint(1, 12), 1 + step / 100
        costs.observe(rows, truth.of(rows) * speed * rng.choice([0.97, 1, 1.03] * 3 + [4]))
        costs.observe_draft(1, 0.05 * truth.of(1) * speed)
    assert costs.knee == pytest.approx(knee, rel=0.2)
    assert costs.draft_share == pytest.approx(0.05, rel=0.2)
