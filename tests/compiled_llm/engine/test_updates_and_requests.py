"""What becomes of requests around an update or a sleep."""

import asyncio
import threading

import pytest

from compilation.report import CompileReport
from compiled_llm import AsyncEngineArgs, AsyncLLM, CompiledLLM, RequestError
from compiled_llm.api import startup
from model_executor.control import GetCompileReport, Sleep, UpdateWeights
from tests.support.fake_engines import VOCAB, greedy
from tests.support.fake_runner import FakeRunner, logits_after

OPTIONS = {"device": "cpu", "optimization_level": 0, "block_size": 4}
LONG = 30


class Trainable(FakeRunner):
    """Its one weight is the token that it always predicts. Each step takes a permit."""

    def __init__(self, overlaps):
        super().__init__(256, 4, VOCAB, overlaps)
        self.permits = threading.Semaphore(1000)
        self.update_weights({"token": 1})

    def submit(self, step):
        assert self.permits.acquire(timeout=60)
        return super().submit(step)

    def update_weights(self, tensors):
        if "token" not in tensors:
            raise ValueError("no such weight")
        logits = logits_after([0], VOCAB)
        logits[tensors["token"]] = 100
        self.logits_after = lambda _: logits

    def control(self, command):
        match command:
            case UpdateWeights(tensors):
                self.update_weights(tensors)
            case Sleep():
                self.memory.clear()
            case GetCompileReport():
                return CompileReport()
        return []


@pytest.fixture(params=[False, True], ids=["in_turn", "overlapped"])
def runner(request, monkeypatch):
    runner = Trainable(request.param)
    monkeypatch.setattr(startup, "start_runner", lambda config: runner)
    return runner


def summary(outputs):
    tokens = [token for output in outputs for token in output.outputs[0].token_ids]
    return set(tokens), len(tokens) == LONG, outputs[-1].outputs[0].finish_reason


async def last_of(outputs):
    return summary([output async for output in outputs][-1:])


@pytest.mark.parametrize(("mode", "end"), [("wait", (True, "length")), ("abort", (False, "abort"))])
def test_stream_sees_only_the_old_weights(tiny_llama, runner, mode, end):
    with CompiledLLM(tiny_llama, **OPTIONS) as llm:
        stream = llm.stream([5] * 9, greedy(LONG))
        first = next(stream)
        with pytest.raises(ValueError, match="no such weight"):
            llm.update_weights({"other": 2}, mode="abort")
        llm.update_weights({"token": 2}, mode=mode)
        assert summary([first, *stream]) == ({1}, *end)
        (output,) = llm.generate([5] * 9, greedy(2), use_tqdm=False)
        assert (output.outputs[0].token_ids, output.num_cached_tokens) == ([2, 2], 0)


@pytest.mark.parametrize(("mode", "end"), [("wait", (True, "length")), ("abort", (False, "abort"))])
def test_async_update_parts_earlier_requests_from_later_ones(tiny_llama, runner, mode, end):
    async def main(llm):
        runner.permits = threading.Semaphore(2)
        earlier = llm.generate([5], greedy(LONG))
        await anext(earlier)
        refused = asyncio.create_task(llm.update_weights({"other": 2}, mode="abort"))
        update = asyncio.create_task(llm.update_weights({"token": 2}, mode=mode))
        await asyncio.sleep(0)
        later, given_up = (llm.submit("", [llm.requests.create([5], greedy(LONG))], False) for _ in "ab")
        given_up.abort()
        runner.permits.release(1000)
        with pytest.raises(ValueError, match="no such weight"):
            await refused
        await update
        assert await last_of(earlier) == ({1}, *end)
        assert summary(await anext(later)) == ({2}, True, "length")
        assert summary(await anext(given_up)) == (set(), False, "abort")

    with AsyncLLM(AsyncEngineArgs(tiny_llama, **OPTIONS)) as llm:
        asyncio.run(main(llm))


def test_sleeping_engine_refuses_requests_until_every_tag_is_awake(tiny_llama, runner):
    with CompiledLLM(tiny_llama, **OPTIONS) as llm:
        unstarted = llm.stream([5])
        for bad in (lambda: llm.sleep(3), lambda: llm.sleep(mode="keep"), lambda: llm.wake_up("weights")):
            with pytest.raises(RequestError, match="must be"):
                bad()
        assert not llm.is_sleeping()
        llm.sleep()
        llm.wake_up(tags=["weights"])
        assert llm.is_sleeping()
        for call in (lambda: llm.generate([5]), lambda: llm.stream([5]), lambda: next(unstarted), llm.verify):
            with pytest.raises(RequestError, match="asleep; call wake_up"):
                call()
        llm.wake_up(tags=["kv_cache"])
        assert not llm.is_sleeping()
        assert llm.generate([5], greedy(2), use_tqdm=False)[0].outputs[0].token_ids == [1, 1]


def test_async_engine_outlives_a_request_in_its_sleep(tiny_llama, runner):
    async def main(llm):
        running = llm.generate([5], greedy(LONG))
        first = await anext(running)
        await llm.sleep(2, mode="wait")
        assert summary([first, *[output async for output in running]][-1:]) == ({1}, True, "length")
        assert await llm.is_sleeping()
        with pytest.raises(RequestError, match="asleep"):
            await anext(llm.generate([5]))
        await llm.wake_up()
        assert await last_of(llm.generate([5], greedy(LONG))) == ({1}, True, "length")

    with AsyncLLM(AsyncEngineArgs(tiny_llama, **OPTIONS)) as llm:
        asyncio.run(main(llm))


@pytest.mark.parametrize("change", ["update", "sleep"])
def test_request_that_is_still_tokenized_keeps_its_place(tiny_llama, runner, monkeypatch, change):
    async def main(llm):
        tokenized, create = threading.Event(), llm.requests.create

        def slow_create(prompt, *args, **options):
            assert prompt != [6] or tokenized.wait(60)
            return create(prompt, *args, **options)

        monkeypatch.setattr(llm.requests, "create", slow_create)
        earlier = asyncio.create_task(last_of(llm.generate([6], greedy(LONG))))
        calls = [llm.update_weights({"token": 2})]
        if change == "sleep":
            calls = [llm.sleep(mode="wait"), *calls, llm.wake_up()]
        changes = asyncio.gather(*calls)
        later = asyncio.create_task(last_of(llm.generate([5], greedy(LONG))))
        await asyncio.wait([changes, later], timeout=0.05)  # their chance to overtake
        tokenized.set()
        assert await earlier == ({1}, True, "length")
        assert await later == ({2}, True, "length")
        await changes

    with AsyncLLM(AsyncEngineArgs(tiny_llama, **OPTIONS)) as llm:
        asyncio.run(main(llm))


def test_request_aborted_between_two_updates_does_not_run(tiny_llama, runner):
    async def main(llm):
        runner.permits = threading.Semaphore(2)
        running = llm.generate([5], greedy(LONG))
        await anext(running)
        first = asyncio.create_task(llm.update_weights({"token": 2}))
        await asyncio.sleep(0)
        given_up = llm.submit("", [llm.requests.create([5], greedy(LONG))], False)
        second = asyncio.create_task(llm.update_weights({"token": 3}))
        await asyncio.sleep(0)
        given_up.abort()
        runner.permits.release(1000)
        await asyncio.gather(first, second)
        assert summary(await anext(given_up)) == (set(), False, "abort")

    with AsyncLLM(AsyncEngineArgs(tiny_llama, **OPTIONS)) as llm:
        asyncio.run(main(llm))
