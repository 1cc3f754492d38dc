"""Keeps the ranks in step: every message goes to all of them, and one's failure ends them all."""

import atexit
import logging
import math
import pickle
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from compiled_llm.config import forks
from compiled_llm.executor.interface import Executor, RankFailedError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_IDLE_SECONDS = 2


class Refusal(NamedTuple):
    """How a ValueError is taken. When every rank raises one, the caller gets it and the ranks live on."""

    # How long the other ranks get to answer. They may be in a collective, waiting for the one that raised.
    patience: float
    # Whether the ranks are still alike if only some of them refuse.
    may_differ: bool = False


STEP = Refusal(patience=3)
CHANGE = Refusal(patience=300)
QUESTION = Refusal(patience=300, may_differ=True)


class _Call(NamedTuple):
    message: bytes
    # None at start-up, where any error is passed on as it is.
    refusal: Refusal | None
    answers: Future[list[Any]]


class _Sent(NamedTuple):
    refusal: Refusal | None
    answers: Future[list[Any]]
    # Why it has not reached every rank.
    error: Exception | None


class RankGroup:
    """Only threads of its own talk to the ranks, so Ctrl-C cannot cut a message in half.

    One sends and one receives, so that a pipeline's first stage gets a step while its last is still busy.
    """

    def __init__(self, executor: Executor) -> None:
        self.places = executor.places
        # Why the ranks are gone, once they are.
        self.end: str | None = None
        self._executor = executor
        # None asks a thread to stop.
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._sent: queue.SimpleQueue[_Sent | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closed = False
        self._threads = [
            threading.Thread(target=loop, name="ranks", daemon=True) for loop in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()
        forks.mend_in_child(self, RankGroup._disown)
        # Registered after Ray's own handler, so that it runs before that.
        atexit.register(self.close)

    def call(self, refusal: Refusal | None, method: str, *arguments: Any) -> Future[list[Any]]:
        """Calls a method of each `Rank`, after all earlier calls."""
        call = _Call(_message(method, *arguments), refusal, Future())
        with self._lock:
            if self.end is not None:
                raise RankFailedError(self.end)
            self._calls.put(call)
        return call.answers

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self.end = self.end or "the engine is closed"
            self._calls.put(None)
        try:
            self._executor.kill()
            if threading.current_thread() not in self._threads:  # the collector may call this from any thread
                self._threads[-1].join()
        finally:
            self._executor.close()

    def _disown(self) -> None:
        """A forked child must neither call the parent's ranks nor end them."""
        self._lock, self._closed, self.end = threading.RLock(), True, forks.INHERITED

    def _send(self) -> None:
        while (call := self._calls.get()) is not None:
            failure = None
            try:
                if self.end is None:
                    self._executor.send(call.message)
            except Exception as error:
                failure = error
            self._sent.put(_Sent(call.refusal, call.answers, failure))
            del call  # it may hold a model's worth of weights
        self._sent.put(None)

    def _receive(self) -> None:
        while (call := self._next_sent()) is not None:
            try:
                if self.end is not None:
                    raise RankFailedError(self.end)
                if call.error is not None:
                    raise call.error
                answers, refused = self._collect(call.refusal)
            except Exception as error:
                self._fail(error, quietly=call.refusal is None)
                passed_on = call.refusal is None or (isinstance(error, RankFailedError) and not self._closed)
                call.answers.set_exception(error if passed_on else RankFailedError(self.end))
            else:
                if refused is None:
                    call.answers.set_result(answers)
                else:
                    call.answers.set_exception(refused)

    def _next_sent(self) -> _Sent | None:
        while True:
            try:
                return self._sent.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                # A rank that dies between requests should not leave the others holding their devices.
                self._calls.put(_Call(_message("ping"), STEP, Future()))
                self._watch()

    def _watch(self) -> None:
        """The sending thread may be held up by a rank that waits for a dead one."""
        try:
            if self.end is None:
                self._executor.receive((), 0)
        except Exception as error:
            self._fail(error, quietly=False)

    def _collect(self, refusal: Refusal | None) -> tuple[list[Any], ValueError | None]:
        """Raises if the ranks cannot go on."""
        answers: dict[int, Any] = {}
        errors: dict[int, Exception] = {}
        deadline = math.inf
        while len(answers) < len(self.places) and time.monotonic() < deadline:
            if self._closed:
                raise RankFailedError(self.end)
            awaited = [rank for rank in range(len(self.places)) if rank not in answers]
            for rank, data in self._executor.receive(awaited, _POLL_SECONDS).items():
                answers[rank] = answer = pickle.loads(data)
                if isinstance(answer, Exception):
                    errors[rank] = answer
                    # Any other error may only be the echo of a rank's death, which then shows within moments.
                    patience = refusal.patience if refusal and isinstance(answer, ValueError) else 1
                    deadline = min(deadline, time.monotonic() + patience)
        if not errors:
            return [answers[rank] for rank in sorted(answers)], None
        rank, error = next(iter(errors.items()))
        if refusal is None:
            raise error
        faults = [(rank, error) for rank, error in errors.items() if not isinstance(error, ValueError)]
        if not faults and len(answers if refusal.may_differ else errors) == len(self.places):
            assert isinstance(error, ValueError)
            return [], error
        rank, error = faults[0] if faults else (rank, error)
        raise RankFailedError(f"rank {rank} failed with {type(error).__name__}: {error}") from error

    def _fail(self, error: Exception, quietly: bool) -> None:
        with self._lock:
            if self.end is not None:
                return
            self.end = str(error)
        if not quietly:
            logger.error("Stopping all ranks, as %s", error)
        try:
            self._executor.kill(str(error))
        except Exception:
            logger.exception("The ranks could not be stopped.")


def _message(method: str, *arguments: Any) -> bytes:
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
