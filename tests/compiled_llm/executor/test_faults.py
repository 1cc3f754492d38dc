"""Nothing hangs, and no process is left behind."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from compiled_llm import AsyncEngineArgs, AsyncLLM, SamplingParams
from compiled_llm.api.step_thread import EngineDeadError
from tests.support.checkpoints import edited_copy
from tests.support.engines import SMALL
from tests.support.marks import slow
from tests.support.ranks import assert_gone, descendants, rank_processes, start

# It has no guard for __main__.
SCRIPT = """
import sys
from compiled_llm import LLM, SamplingParams

llm = LLM(sys.argv[1], tensor_parallel_size=2, distributed_executor_backend=sys.argv[2], optimization_level=0)

def ask(tokens):
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].token_ids

def ask_forever():
    print("generating", flush=True)
    while True:
        ask(300)

before = ask(4)
try:
    ask_forever()
except KeyboardInterrupt:
    print("same" if ask(4) == before else "different", flush=True)
ask_forever()
"""


def start_async(model):
    return AsyncLLM(AsyncEngineArgs(model, tensor_parallel_size=2, optimization_level=0, **SMALL))


@pytest.fixture
def script(tiny_llama, tmp_path):
    """Runs in a process group of its own, as a terminal's job does."""
    path, started = tmp_path / "script.py", []
    path.write_text(SCRIPT)

    def run(backend):
        command = [sys.executable, path, tiny_llama, backend]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("backend", "last_signal"),
    [
        slow("mp", signal.SIGINT),
        ("mp", signal.SIGKILL),
        slow("ray", signal.SIGINT),
    ],
)
def test_a_script_survives_a_caught_ctrl_c_and_takes_its_ranks_with_it(script, backend, last_signal):
    process = script(backend)
    assert process.stdout.readline() == "generating\n"
    children = descendants(process.pid)
    assert len(rank_processes(children)) == 2
    time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    assert [process.stdout.readline() for _ in range(2)] == ["same\n", "generating\n"]
    os.killpg(process.pid, last_signal)
    assert process.wait(20) != 0
    assert_gone(children)


def test_ctrl_c_while_the_ranks_start(script):
    process = script("mp")
    while len(ranks := rank_processes(descendants(process.pid))) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(20) == -signal.SIGINT
    assert_gone(ranks)


def test_a_fault_while_loading_is_passed_on(tiny_llama, tmp_path):
    model = edited_copy(
        tiny_llama, tmp_path, tensors=lambda all: {k: all[k] for k in all if k != "model.norm.weight"}
    )
    with pytest.raises(ValueError, match=r"lack the tensor model\.norm\.weight"):
        start(model)
    assert not rank_processes(descendants())


def test_a_rank_that_dies_between_requests_ends_the_other_and_fails_the_health_check(tiny_llama):
    llm = start_async(tiny_llama)
    try:
        asyncio.run(llm.check_health())
        ranks = rank_processes(descendants())
        ranks[0].kill()
        assert_gone(ranks)
        with pytest.raises(EngineDeadError, match=rf"rank 0 \(pid {ranks[0].pid}\) died of signal 9"):
            asyncio.run(llm.check_health())
        # A server ends on this, and a replica is replaced.
        assert llm.errored
    finally:
        llm.shutdown()


@pytest.mark.slow
def test_a_dead_rank_fails_all_open_streams(tiny_llama):
    async def main(llm):
        params = SamplingParams(max_tokens=300, ignore_eos=True)
        streams = [llm.generate("Hi", params, request_id=name) for name in "ab"]
        for stream in streams:
            await anext(stream)
        ranks = rank_processes(descendants())
        ranks[0].kill()
        async with asyncio.timeout(10):
            for stream in streams:
                with pytest.raises(EngineDeadError):
                    _ = [output async for output in stream]
        assert_gone(ranks)

    llm = start_async(tiny_llama)
    try:
        asyncio.run(main(llm))
    finally:
        llm.shutdown()
