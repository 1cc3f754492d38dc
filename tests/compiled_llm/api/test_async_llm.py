import asyncio
import threading
from contextlib import aclosing

import pytest

from compiled_llm import AsyncEngineArgs, AsyncLLM, EngineDeadError, RequestError, RequestOutputKind
from compiled_llm.api import startup
from tests.support.fake_engines import VOCAB, greedy, is_idle, metric, reference
from tests.support.fake_runner import FakeRunner


@pytest.fixture(params=[False, True], ids=["in_turn", "overlapped"])
def llm(request, tiny_llama, monkeypatch):
    runner = FakeRunner(256, 4, VOCAB, overlaps=request.param)
    monkeypatch.setattr(startup, "start_runner", lambda config: runner)
    args = AsyncEngineArgs(tiny_llama, device="cpu", optimization_level=0, block_size=4)
    with AsyncLLM.from_engine_args(args) as engine:
        engine.runner = runner
        yield engine
    assert runner.closed


def gate(llm):
    """Each step then waits for a permit."""
    permits, submit = threading.Semaphore(0), llm.runner.submit

    def gated(step):
        assert permits.acquire(timeout=60)
        return submit(step)

    llm.runner.submit = gated
    return permits


async def collect(outputs):
    return [output.outputs[0] async for output in outputs]


def test_each_kind_of_output(llm):
    async def main():
        return await asyncio.gather(
            *(collect(llm.generate([1, 2], greedy(3, output_kind=kind))) for kind in RequestOutputKind)
        )

    a, b, c = reference([1, 2], 3)
    expected = [[[a], [a, b], [a, b, c]], [[a], [b], [c]], [[a, b, c]]]
    assert [[each.token_ids for each in outputs] for outputs in asyncio.run(main())] == expected


def test_requests_that_arrive_during_a_step_are_batched(llm):
    permits = gate(llm)

    async def main():
        streams = [llm.submit("x", [llm.requests.create([index], greedy())], False) for index in range(5)]
        permits.release(100)
        return [output.outputs[0].token_ids for stream in streams async for (output,) in stream]

    assert asyncio.run(main()) == [reference([index]) for index in range(5)]
    assert len(llm.runner.steps[1].sequences) == 5


def test_abort_and_closing_both_free_the_request(llm):
    permits = gate(llm)

    async def main():
        permits.release(2)
        async with aclosing(llm.generate([1], greedy(300), "closed")) as outputs:
            assert (await anext(outputs)).request_id == "closed"
            with pytest.raises(RequestError, match="in use"):
                await anext(llm.generate([1], greedy(), "closed"))
        early = asyncio.create_task(collect(llm.generate([2], greedy(300), "aborted")))
        await asyncio.sleep(0)
        call = llm._calls["aborted"]
        await llm.abort(["aborted", "unknown"])
        # It was aborted while it was tokenized, and the engine hears of that only after it is submitted.
        while call.stream is None:
            await asyncio.sleep(0.001)
        permits.release(100)
        return await early

    assert asyncio.run(main())[-1].finish_reason == "abort"
    assert is_idle(llm) and metric(llm, "request_success", finished_reason="abort").value == 2


def test_a_failing_step_ends_every_request_and_refuses_new_ones(llm):
    llm.runner.logits_after = lambda context: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
            asyncio.run(collect(llm.generate([1], greedy())))
    assert llm.errored
