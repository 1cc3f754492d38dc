"""After a fork, every engine answers or raises with the remedy. A child that hangs is ended by an alarm."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compiled_llm import AsyncEngineArgs, AsyncLLM
from tests.support.engines import SMALL, start
from tests.support.fake_engines import greedy, tokens_of
from tests.support.marks import slow

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PROMPT = list(range(3, 90))


def in_child(action):
    """The text of what the action returns or raises in a forked process."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            os.write(writer, str(action()).encode())
        except Exception as error:
            os.write(writer, str(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    assert os.waitpid(child, 0)[1] == 0
    with open(reader) as text:
        return text.read()


def ask(llm):
    return tokens_of(llm.generate(PROMPT, greedy(3), use_tqdm=False))


def names_the_remedy(text):
    return "fork" in text and "'spawn'" in text


@pytest.mark.parametrize("level", [0, *(slow(level) for level in (1, 2, 3))])
def test_inherited_and_new_engines_answer_with_all_threads(tiny_llama, level):
    with start(tiny_llama, optimization_level=level, enable_prefix_caching=False) as llm:
        expected = ask(llm)
        torch.ones(1 << 20).exp_()

        def both():
            torch.ones(1 << 20).exp_()
            return ask(llm), ask(start(tiny_llama, optimization_level=level)), torch.get_num_threads()

        assert in_child(both) == str((expected, expected, torch.get_num_threads()))
        assert ask(llm) == expected


@pytest.mark.parametrize("place", ["step", "tokenizer"])
def test_a_fork_while_another_thread_is_inside(tiny_llama, monkeypatch, place):
    inside, may_leave = threading.Event(), threading.Event()
    with start(tiny_llama, optimization_level=0) as llm, ThreadPoolExecutor() as pool:
        owner, name = (llm.engine.runner, "submit") if place == "step" else (llm.engine.requests, "create")
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: inside.set() or (may_leave.wait() and method(*args)))
        other = pool.submit(ask, llm)
        try:
            assert inside.wait(120)
            assert names_the_remedy(in_child(lambda: ask(llm)))
            assert names_the_remedy(in_child(lambda: start(tiny_llama, optimization_level=0)))
            assert in_child(llm.close) == "None"
        finally:
            may_leave.set()
        assert other.result() == ask(llm)


def test_an_inherited_async_engine_raises_and_shuts_down(tiny_llama):
    async def generate():
        return tokens_of([output async for output in llm.generate(PROMPT, greedy(3))][-1:])

    with AsyncLLM(AsyncEngineArgs(tiny_llama, optimization_level=0, **SMALL)) as llm:
        expected = asyncio.run(generate())
        for call in (generate, llm.sleep, llm.check_health):
            assert names_the_remedy(in_child(lambda call=call: asyncio.run(call())))
        assert in_child(llm.shutdown) == "None"
        assert asyncio.run(generate()) == expected


def test_an_inherited_stream_raises(tiny_llama):
    with (
        start(tiny_llama, optimization_level=0) as llm,
        contextlib.closing(llm.stream(PROMPT, greedy())) as stream,
    ):
        next(stream)
        assert names_the_remedy(in_child(lambda: list(stream)))


SCRIPT = """
import os, signal, sys

def engine(**options):
    from compiled_llm import LLM
    return LLM(sys.argv[1], device="cpu", dtype="float32", **options)

def ask(llm):
    return len(llm.generate(list(range(3, 90)), use_tqdm=False))

def in_child(action):
    if not (child := os.fork()):
        signal.alarm(240)
        try:
            print(action())
        except RuntimeError as error:
            print("'spawn'" in str(error))
        sys.exit()  # which runs the handlers and finalizers
    # Ray's native destructors crash in a fork, after Python has ended.
    ends = (0, -signal.SIGSEGV) if "ray" in sys.modules else (0,)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in ends
"""


def run(model, lines):
    done = subprocess.run([sys.executable, "-u", "-c", SCRIPT + lines, model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 2])
def test_a_parent_that_only_used_torch(tiny_llama, level):
    lines = "import torch; torch.ones(1 << 20).exp_()\n"
    printed, log = run(tiny_llama, lines + f"in_child(lambda: ask(engine(optimization_level={level})))")
    assert printed == ["1"] and "Using one thread" in log


@pytest.mark.slow
def test_a_child_that_imports_torch_itself_keeps_its_threads(tiny_llama):
    printed, log = run(
        tiny_llama, "in_child(lambda: __import__('torch') and ask(engine(optimization_level=0)))"
    )
    assert printed == ["1"] and "Using one thread" not in log


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_a_child_leaves_the_parents_ranks_alone(tiny_llama, backend):
    lines = f"""
options = dict(tensor_parallel_size=2, distributed_executor_backend={backend!r}, optimization_level=0)
llm = engine(**options)
for action in (lambda: ask(llm), llm.compile_report, llm.close, lambda: ask(engine(**options))):
    in_child(action)
print(ask(llm))
"""
    assert run(tiny_llama, lines)[0] == ["True", "True", "None", "True" if backend == "ray" else "1", "1"]
