"""The engine's side of the worker processes: one for each grammar in use, and a few that were lately."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, wait
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

from compiled_llm.engine import grammar_worker
from compiled_llm.requests.inputs import RequestError

MAX_IDLE_WORKERS = 8
# A worker may also have been killed from outside, so its grammar gets another try after a while.
_REFUSAL_SECONDS = 30


class Source(NamedTuple):
    text: str
    # Whether its terminals may be single characters, as in a translation from GBNF.
    by_character: bool


class Answer(NamedTuple):
    mask: bytes
    error: str
    # From the call to the answer.
    seconds: float


OVER_LIMITS = Answer(
    b"",
    f"it needs more than {grammar_worker.MAX_CPU_SECONDS} seconds of CPU time, "
    f"{grammar_worker.MAX_MEMORY >> 30} GiB of memory or {grammar_worker.MAX_STACK >> 20} MiB of stack; "
    "shorten its chains of references, its lists of alternatives or its repetition counts",
    0.0,
)


class Worker:
    """Runs the methods of a `Matchers` in the order of the calls. A thread does the waiting."""

    def __init__(self, connection: Connection) -> None:
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.loaded: Future[Answer] = Future()
        self._last_asked = self.loaded
        # Unlike an executor, this queue may be used from a finalizer.
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_relay, args=(connection, self._calls), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._calls.put, None)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_idle(self) -> bool:
        return not self.users and (self._last_asked.done() or not self.is_alive)

    def tell(self, method: str, *arguments: Any) -> None:
        self._calls.put(((method, arguments), None, 0.0))

    def ask(self, method: str, *arguments: Any) -> Future[Answer]:
        future: Future[Answer] = Future()
        self._calls.put(((method, arguments), future, time.monotonic()))
        self._last_asked = future
        return future


class _Waiter:
    """A user of a worker that has no matcher in it."""


class WorkerPool:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._vocabulary = tokenizer_json, vocab_size, eos_token_ids
        self._lock = threading.Lock()
        # By grammar, the most recently taken last.
        self._workers: dict[Source, Worker] = {}
        # When each grammar that lately ended its worker did so, by its hash.
        self._refused: dict[int, float] = {}
        self._start()

    def take(self, source: Source, user: object) -> Worker:
        """A worker that keeps this grammar for as long as `user` lives. It may still be compiling."""
        with self._lock:
            worker = self._workers.pop(source, None)
            if worker is None or not worker.is_alive:
                worker = self._evict() or self._fork()
                worker.loaded = worker.ask("load", *source)
            worker.users.add(user)
            self._workers[source] = worker
            return worker

    def first_answer(self, source: Source) -> Answer:
        """Waits until the grammar is compiled."""
        with self._lock:
            since = time.monotonic() - _REFUSAL_SECONDS
            self._refused = {key: when for key, when in self._refused.items() if when > since}
            if hash(source) in self._refused:
                return OVER_LIMITS
        user = _Waiter()
        worker = self.take(source, user)
        while not wait([worker.loaded], 0.1).done:
            worker = self.take(source, user)  # Another, if this one had been killed.
        if (answer := worker.loaded.result()) is OVER_LIMITS:
            with self._lock:
                self._refused[hash(source)] = time.monotonic()
        return answer

    def _evict(self) -> Worker | None:
        """Makes room for one more. Reusing a worker that is left over is faster than a fork."""
        idle = [source for source, worker in self._workers.items() if worker.is_idle]
        evicted = [self._workers.pop(source) for source in idle[: 1 - MAX_IDLE_WORKERS]]
        return next((worker for worker in evicted if worker.is_alive), None)

    def _fork(self) -> Worker:
        if self._process.poll() is not None:  # It was killed, or belongs to the process that forked this one.
            self._start()
        ours, theirs = Pipe()
        with theirs:
            send_handle(self._connection, theirs.fileno(), self._process.pid)
        return Worker(ours)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", grammar_worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                # Ctrl-C is for the engine.
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _end, self._process)
        self._connection.send(self._vocabulary)
        self.special_token_ids, error = self._connection.recv()
        if error:
            raise RequestError(f"structured_outputs cannot work with this tokenizer: {error}")


def _relay(connection: Connection, calls: queue.SimpleQueue[Any]) -> None:
    """Ends when the worker does, and the other way round. Only a call that ends it gets to know."""
    with connection, contextlib.suppress(ConnectionError):
        for message, future, start in iter(calls.get, None):
            connection.send(message)
            if future is not None:
                try:
                    mask, error = connection.recv()
                except (EOFError, OSError):
                    future.set_result(OVER_LIMITS)
                    return
                future.set_result(Answer(mask, error, time.monotonic() - start))


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.wait()
