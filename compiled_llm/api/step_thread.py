"""Runs an engine on a thread of its own, and carries its outputs to event loops."""

import asyncio
import atexit
import contextlib
import contextvars
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

from compiled_llm.config import forks
from compiled_llm.engine.engine import Engine
from compiled_llm.engine.request import Request
from compiled_llm.engine.sequence import Call
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.outputs import RequestOutput

logger = logging.getLogger(__name__)

T = TypeVar("T")


class EngineDeadError(RuntimeError):
    """The engine has failed or was shut down, and serves no more requests."""


Failure = EngineDeadError | RequestError


class OutputStream:
    """The outputs of some requests, in lists of all that has arrived. The engine never waits for a reader."""

    def __init__(self, request_ids: set[str], abort: Callable[[list[str]], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._unfinished = request_ids
        self._abort = abort
        self._arrived: list[RequestOutput] = []
        self.error: Failure | None = None
        self._ready = asyncio.Event()

    def put(self, item: RequestOutput | Failure) -> None:
        if isinstance(item, Exception):
            self.error = item
        else:
            self._arrived.append(item)
            if item.finished:
                self._unfinished.discard(item.request_id)
        self._ready.set()

    def abort(self) -> None:
        """What is unfinished ends, with the finish reason "abort"."""
        if self._unfinished:
            self._abort(list(self._unfinished))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[RequestOutput]:
        while not self._arrived:
            if not self._unfinished:
                raise StopAsyncIteration
            if self.error is not None:
                raise self.error
            self._ready.clear()
            await self._ready.wait()
        outputs, self._arrived = self._arrived, []
        return outputs


Delivery = tuple[OutputStream, RequestOutput | Failure]


class StepThread:
    def __init__(self, start: Callable[[], Engine]) -> None:
        # Why the engine has stopped, once it has.
        self.end: str | None = None
        self.failed = False
        # None asks the thread to stop.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outbox: list[Delivery] = []
        # Commands that keep their order, each with whether it waits until no request is left.
        self._line: deque[tuple[Callable[[], None], bool]] = deque()
        # Ids of aborted requests, which may still be waiting in that line.
        self._aborted: set[str] = set()
        # By request id. The lock keeps a request from slipping in while the engine stops.
        self._streams: dict[str, OutputStream] = {}
        self._unanswered: set[Future[Any]] = set()
        self._lock = threading.Lock()
        started: Future[Engine] = Future()
        # The caller's context says who follows the phases of the start.
        arguments = (partial(contextvars.copy_context().run, start), started)
        self._thread = threading.Thread(target=self._run, args=arguments, name="engine", daemon=True)
        self._thread.start()
        self.engine = started.result()
        # A thread that is inside torch when the interpreter ends takes the process down.
        atexit.register(self.stop)
        forks.mend_in_child(self, StepThread._mend_after_fork)

    def require_running(self) -> None:
        if self.end is not None:
            raise EngineDeadError(self.end)

    def submit(self, requests: list[Request], streams: bool) -> OutputStream:
        def add() -> None:
            try:
                self.engine.require_ready()
            except RequestError as error:
                self._outbox.append((stream, error))
                for request in requests:
                    del self._streams[request.request_id]
                return
            call = Call()
            for request in requests:
                self.engine.add(request, self._collect, streams, call)
                if request.request_id in self._aborted:
                    self.engine.abort([request.request_id])

        stream = OutputStream({request.request_id for request in requests}, self._abort)
        with self._lock:
            self.require_running()
            self._streams.update((request.request_id, stream) for request in requests)
        self._inbox.put(lambda: self._line.append((add, False)))
        return stream

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Runs `function` on the engine's thread, between two steps."""
        answer, run = self._promise(function)
        self._inbox.put(run)
        return answer

    def call_in_turn(self, function: Callable[[], T], when_idle: bool) -> Future[T]:
        """As `call`, but after earlier requests have begun, or ended if `when_idle`. Later ones wait."""
        answer, run = self._promise(function)
        self._inbox.put(lambda: self._line.append((run, when_idle)))
        return answer

    def stop(self) -> None:
        """Waits for the current step. Unfinished requests get an EngineDeadError."""
        self._inbox.put(None)
        self._thread.join()
        atexit.unregister(self.stop)

    def _mend_after_fork(self) -> None:
        self._lock, self.end = threading.Lock(), self.end or forks.INHERITED
        for stream in self._streams.values():
            stream.error = EngineDeadError(self.end)

    def _promise(self, function: Callable[[], T]) -> tuple[Future[T], Callable[[], None]]:
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it

        def run() -> None:
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)
            self._unanswered.remove(answer)

        with self._lock:
            self.require_running()
            self._unanswered.add(answer)
        return answer, run

    def _abort(self, request_ids: list[str]) -> None:
        def abort() -> None:
            self.engine.abort(request_ids)
            self._aborted.update(request_ids)

        self._inbox.put(abort)

    def _run(self, start: Callable[[], Engine], started: Future[Engine]) -> None:
        # OpenMP keeps a team for each thread that computes, and two teams on the same cores slow each other.
        # So the thread that steps is also the one that loads and compiles.
        try:
            with forks.unsafe_to_fork():
                engine = start()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(engine)
        try:
            while self._read_inbox(wait=not engine.has_requests and not self._line):
                while self._line and not (self._line[0][1] and engine.has_requests):
                    self._line.popleft()[0]()
                if not self._line:
                    self._aborted.clear()
                if engine.has_requests:
                    engine.step()
                self._deliver()
        except BaseException as error:
            logger.exception("The engine failed.")
            self.failed = True
            self._end_all(f"the engine failed with {type(error).__name__}; its log has the details")
        else:
            self._end_all("the engine has shut down")
        engine.close()

    def _read_inbox(self, wait: bool) -> bool:
        """Takes in all that has arrived, so that it joins the next step. False if asked to stop."""
        while wait or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            command()
            wait = False
        return True

    def _collect(self, output: RequestOutput) -> None:
        if stream := self._streams.get(output.request_id):
            self._outbox.append((stream, output))

    def _end_all(self, reason: str) -> None:
        self._deliver()
        with self._lock:
            self.end = reason
        for answer in self._unanswered:
            answer.set_exception(EngineDeadError(reason))
        self._outbox += [(stream, EngineDeadError(reason)) for stream in set(self._streams.values())]
        self._streams.clear()
        self._deliver()

    def _deliver(self) -> None:
        """Wakes each event loop once a step, however many requests it waits for."""
        by_loop: dict[asyncio.AbstractEventLoop, list[Delivery]] = {}
        for stream, item in self._outbox:
            by_loop.setdefault(stream.loop, []).append((stream, item))
            if isinstance(item, RequestOutput) and item.finished:
                del self._streams[item.request_id]
        self._outbox.clear()
        for loop, deliveries in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_put_all, deliveries)


def _put_all(deliveries: list[Delivery]) -> None:
    for stream, item in deliveries:
        stream.put(item)
