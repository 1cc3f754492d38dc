"""How an engine keeps the stages of a pipeline busy."""

from types import SimpleNamespace

import pytest

from model_executor.platforms import CpuPlatform
from tests.support.fake_engines import greedy, is_idle, reference, tokens_of

pytestmark = pytest.mark.parametrize("make_llm", [False], indirect=True)


@pytest.fixture
def pipeline(make_llm, monkeypatch):
    """Its `depths` has the number of steps in flight whenever one was waited for."""
    monkeypatch.setattr(CpuPlatform, "device_count", lambda _: 3)
    llm = make_llm(pipeline_parallel_size=3, max_num_batched_tokens=64, max_num_seqs=16)
    submit, llm.depths = llm.runner.submit, []

    def result(submitted):
        llm.depths.append(len(llm.runner.steps) - len(llm.depths))
        return submitted.result()

    def counted(step):
        submitted = submit(step)
        return SimpleNamespace(result=lambda: result(submitted))

    llm.runner.submit = counted
    return llm


def test_decoding_sequences_are_divided_among_the_steps_in_flight(pipeline):
    prompts = [[number, 1] for number in range(12)]
    outputs = pipeline.generate([{"prompt_token_ids": each} for each in prompts], greedy(20))
    assert tokens_of(outputs) == [reference(each, 20) for each in prompts]
    assert {len(step.sequences) for step in pipeline.runner.steps[1:-3]} == {4}
    assert set(pipeline.depths[1:-6]) == {3}
    assert is_idle(pipeline)


def test_one_prompt_is_in_every_stage_at_once(pipeline):
    prompt = list(range(60))
    assert tokens_of(pipeline.generate({"prompt_token_ids": prompt}, greedy(1))) == [reference(prompt, 1)]
    assert [step.sequences[0].num_tokens for step in pipeline.runner.steps] == [20] * 3
    assert pipeline.depths == [3, 2, 1]


def test_an_interrupt_with_steps_in_flight_leaves_the_engine_whole(pipeline):
    prompts, submit = [{"prompt_token_ids": [number]} for number in range(6)], pipeline.runner.submit

    def interrupted(step):
        if len(pipeline.runner.steps) == 6:
            raise KeyboardInterrupt
        return submit(step)

    pipeline.runner.submit = interrupted
    with pytest.raises(KeyboardInterrupt):
        pipeline.generate(prompts, greedy())
    pipeline.runner.submit = submit
    assert tokens_of(pipeline.generate(prompts, greedy())) == [reference([number]) for number in range(6)]
