"""A command that is declared once reaches ranks, a draft model and replicas."""

import asyncio
from pathlib import Path

import pytest

from compiled_llm import AsyncEngineArgs, EngineDeadError, RankFailedError
from compiled_llm.api import startup
from compiled_llm.executor.ranks import RanksRunner
from compiled_llm.replicas.deployment import deployed
from compiled_llm.replicas.pool import Pool
from model_executor.control import Command, StartProfile
from model_executor.runner import threads
from tests.support import ranks
from tests.support.fake_engines import VOCAB
from tests.support.fake_hosts import Handle, InProcessExecutor
from tests.support.fake_runner import FakeRunner
from tests.support.toy_command import Sign


def two_ranks(config=None):
    runners = [FakeRunner(64, 16, VOCAB) for _ in range(2)]
    return RanksRunner(None, InProcessExecutor(runners)), runners


def signatures(folder, role):
    return sorted(path.name for path in folder.glob(f"{role}-*"))


async def sign_through(pool, folder):
    with pytest.raises(EngineDeadError, match="none was given"):
        await pool.control(Sign(folder))
    await pool.start()
    try:
        with pytest.raises(ValueError, match="nowhere to sign"):
            await pool.control(Sign(folder / "missing"))
        return await pool.control(Sign(folder))
    finally:
        pool.shutdown()


def test_every_rank_of_both_models_of_every_replica(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "start_runner", lambda config: two_ranks()[0])
    args = AsyncEngineArgs(tiny_llama, optimization_level=0, speculative_config={"model": tiny_llama})
    handles = [Handle(args) for _ in range(3)]
    try:
        answer = asyncio.run(sign_through(Pool(handles, handles[0].service.offer), tmp_path))
    finally:
        for handle in handles:
            handle.service.shutdown()
    assert sorted(answer) == signatures(tmp_path, "target")
    assert len(answer) == len(signatures(tmp_path, "draft")) == 6


class Refused(Command[None]):
    def run(self, runner):
        if runner.closed:
            raise ValueError("not here")


class RefusedQuestion(Refused):
    changes_runner = False


def test_a_refusal_by_one_rank_ends_them_all_only_if_it_leaves_them_apart(tmp_path):
    runner, (first, second) = two_ranks()
    second.closed, second.profiler.check = True, lambda folder: Refused().run(second)
    for command in (RefusedQuestion(), StartProfile(tmp_path)):
        with pytest.raises(ValueError, match="not here"):
            runner.control(command)
    assert runner.failure is None and not first.profiler.running
    with pytest.raises(RankFailedError, match="rank 1 failed"):
        runner.control(Refused())
    runner.close()


@pytest.mark.slow
def test_ranks_and_a_draft_in_real_processes(tiny_llama, tmp_path):
    with ranks.start(tiny_llama, speculative_config={"model": tiny_llama}) as llm:
        assert sorted(llm.control(Sign(tmp_path))) == signatures(tmp_path, "target")
    assert len({name.split("-")[1] for name in signatures(tmp_path, "target")}) == 2
    assert signatures(tmp_path, "draft")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_replicas_in_real_processes(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda *_: 2)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    options = {"optimization_level": 0, "device": "cpu", "speculative_config": {"model": tiny_llama}}
    with deployed(AsyncEngineArgs(tiny_llama, data_parallel_size=2, **options)) as pool:
        answer = asyncio.run(sign_through(pool, tmp_path))
    assert len({name.split("-")[1] for name in answer}) == len(signatures(tmp_path, "draft")) == 2
