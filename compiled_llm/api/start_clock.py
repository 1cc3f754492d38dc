"""Times a start as its user sees it: up to the moment when a request can be served."""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar

from compilation.report import CompileReport, process_launch
from model_executor.control import GetCompileReport, Runner, SetStartupSeconds

logger = logging.getLogger(__name__)

_held: ContextVar["StartClock | None"] = ContextVar("held", default=None)


class StartClock:
    """A command's first clock runs from the launch of its process."""

    def __init__(self) -> None:
        self.report, now = CompileReport(), time.perf_counter()
        self._began = process_launch.pop() if process_launch else now
        if self._began < now:
            self.report.startup_seconds["launch"] = now - self._began

    def add_runner(self, runner: Runner) -> None:
        """From then on, the runner's report has every phase."""
        earlier, self.report = self.report.startup_seconds, runner.control(GetCompileReport())
        self.report.startup_seconds = earlier | self.report.startup_seconds
        self.end_with("other")
        runner.control(SetStartupSeconds(self.report.startup_seconds))

    def end_with(self, phase: str) -> None:
        """It gets the time that no phase has."""
        seconds = self.report.startup_seconds
        seconds[phase] = max(0.0, time.perf_counter() - self._began - sum(seconds.values()))

    def log(self) -> None:
        if _held.get() is None:
            logger.info("Started in %s.", self.report.describe_startup())


def start_clock() -> StartClock:
    return _held.get() or StartClock()


@contextlib.contextmanager
def longer_start(last_phase: str) -> Iterator[None]:
    """For a start that goes on after that of its one engine."""
    token = _held.set(clock := StartClock())
    try:
        yield
    finally:
        _held.reset(token)
    clock.end_with(last_phase)
    clock.log()
