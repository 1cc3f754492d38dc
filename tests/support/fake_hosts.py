"""Stand-ins for the processes of replicas and ranks. Messages are still pickled."""

import pickle
from collections import deque
from types import SimpleNamespace

from compiled_llm.executor.interface import LOOPBACK, Place
from compiled_llm.executor.rank import Rank, Started
from compiled_llm.replicas.host import Host
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.service import EngineService


class Handle:
    """Replaces a dead engine when it is next called, if it `may_start`."""

    def __init__(self, args):
        self.args, self.may_start = args, True
        self.messages = 0
        self.command = SimpleNamespace(remote=lambda *arguments: self.host.command(*arguments))
        self.results = SimpleNamespace(remote=self._results)
        self.replace()

    def replace(self):
        self.service = EngineService(Frontend(self.args))
        self.host = Host(self.service)

    def options(self, stream):
        return self

    def _results(self, session):
        async def messages():
            if self.service.errored and self.may_start:
                self.replace()
            async for results in self.host.results(session):
                self.messages += 1
                yield pickle.loads(pickle.dumps(results))

        return type("Stream", (), {"__aiter__": lambda _: messages(), "cancel": lambda _: None})()


class InProcessExecutor:
    """Has a rank for each of the given runners."""

    def __init__(self, runners):
        self.places = [Place(LOOPBACK, 1)] * len(runners)
        self._answers = [deque() for _ in runners]
        self._ranks = [Rank(number) for number in range(len(runners))]
        for rank, runner in zip(self._ranks, runners, strict=True):
            rank._runner, rank.listen = runner, lambda places: None
            rank._submit, rank._reports = runner.submit, runner is runners[0]
            rank.start = lambda *_, runner=runner: Started(runner.pools, runner.vocab_size, runner.overlaps)

    def send(self, message):
        for rank, answers in zip(self._ranks, self._answers, strict=True):
            answers.append(rank.answer(message))

    def receive(self, ranks, timeout):
        return {rank: self._answers[rank].popleft() for rank in ranks}

    def kill(self, failure=None):
        pass

    close = kill
