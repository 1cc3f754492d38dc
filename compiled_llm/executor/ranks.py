"""Makes the ranks look like one runner to the engine."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from compilation.errors import ConfigError
from compiled_llm.executor.group import CHANGE, QUESTION, STEP, RankGroup
from compiled_llm.executor.interface import Executor
from compiled_llm.executor.rank import Started
from compiled_llm.executor.step_changes import StepSender
from kv.host_share import pools_on_host
from model_executor.config import RunnerConfig
from model_executor.control import Command, T
from model_executor.step import Step, StepResult

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Submitted:
    answers: Callable[[], Future[list[Any]]]

    def result(self) -> StepResult:
        """Every rank of the last stage samples the same tokens, and one reports them."""
        return next(filter(None, self.answers().result()))


def _require_same_weights(group: RankGroup, config: RunnerConfig) -> None:
    """Parts of two versions of a model would run together, and give plausible text."""
    hosts = [place.host for place in group.places]
    if len(set(hosts)) == 1 or config.load.load_format == "dummy":
        return
    samples = group.call(None, "sample_weights", config).result()
    for host, own in zip(hosts, samples, strict=True):
        if own != samples[0]:
            raise ConfigError(
                f"{config.model.model} has other weights on {host} than on {hosts[0]}; copy the files again, "
                "or name a revision"
            )


class RanksRunner:
    def __init__(self, config: RunnerConfig, executor: Executor) -> None:
        self._group = group = RankGroup(executor)
        # For an engine that is dropped without being closed.
        weakref.finalize(self, group.close)
        try:
            _require_same_weights(group, config)
            store = group.call(None, "listen", group.places).result()[0]
            arguments = config, group.places, store, logger.getEffectiveLevel(), pools_on_host()
            ranks: list[Started] = group.call(None, "start", *arguments).result()
        except BaseException:
            group.close()
            raise
        # A block has the same number on every rank, so the smallest pool decides.
        self.pools = [min(sizes) for sizes in zip(*(rank.pools for rank in ranks), strict=True)]
        self.vocab_size, self.overlaps = ranks[0].vocab_size, ranks[0].overlaps
        self._step_numbers, self._sender = itertools.count(), StepSender()

    @property
    def failure(self) -> str | None:
        """It is set within seconds of a rank's death, also while idle."""
        return self._group.end

    def label(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """The engine's side of a step is in no rank's trace."""
        return contextlib.nullcontext()

    def submit(self, step: Step) -> _Submitted:
        group = self._group
        if not self.overlaps:
            answers = self._sender.send(step, functools.partial(group.call, STEP, "run"))
            return _Submitted(lambda: answers)
        number = next(self._step_numbers)
        self._sender.send(step, functools.partial(group.call, STEP, "submit", number)).result()
        return _Submitted(lambda: group.call(STEP, "result", number))

    def control(self, command: Command[T]) -> T:
        if (precondition := command.precondition()) is not None:
            self.control(precondition)
        refusal = CHANGE if command.changes_runner else QUESTION
        return command.merge(self._group.call(refusal, "control", command.portable()).result())

    def post(self, command: Command[T]) -> Future[list[T]]:
        """Sends a command that changes no runner, and does not wait for the ranks' answers."""
        return self._group.call(QUESTION, "control", command.portable())

    def close(self) -> None:
        self._group.close()
