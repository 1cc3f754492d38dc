"""The program that runs llguidance, apart from the engine.

llguidance recurses on the native stack, and its own limits leave time and memory unbounded, so a grammar can
end the process that runs it. This one reads the tokenizer once, and then forks a worker for each grammar.
It is started by its path, and imports nothing of ours.
"""

import contextlib
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# For compiling a grammar, and for each of its masks.
MAX_CPU_SECONDS = 2
# For a grammar and all the sequences that follow it.
MAX_MEMORY = 1 << 30
MAX_STACK = 8 << 20
# With a terminal for each character, a sound grammar needs many more of the parser's items.
_CHARACTER_LIMITS: dict[str, Any] = {"step_max_items": 50_000_000, "max_items_in_row": 20_000}


class Matchers:
    """The places of sequences in one grammar. Methods that answer give a mask, and an error or ""."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = "", False
        # A matcher and the tokens that it has taken. The key None is the start of the grammar.
        self._places: dict[int | None, tuple[LLMatcher, list[int]]] = {}

    def load(self, text: str, by_character: bool) -> tuple[bytes, str]:
        self._source = text, by_character
        # Verbose errors quote the grammar and the output, which must stay out of the logs.
        limits = LLParserLimits(verbose_errors=False, **(_CHARACTER_LIMITS if by_character else {}))
        matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=limits)
        self._places[None] = matcher, []
        return matcher.compute_bitmask(), matcher.get_error()

    def copy(self, original: int | None, key: int) -> None:
        matcher, token_ids = self._places[original]
        self._places[key] = matcher.deep_copy(), token_ids[:]

    def advance(self, key: int, new_token_ids: list[int]) -> tuple[bytes, str]:
        matcher, token_ids = self._places[key]
        token_ids += new_token_ids
        matcher.consume_tokens(new_token_ids)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            # Copies share a lexer, which fails for all once one of them has exhausted it.
            self.load(*self._source)
            matcher = self._places[None][0].deep_copy()
            self._places[key] = matcher, token_ids
            matcher.consume_tokens(token_ids)
            mask = matcher.compute_bitmask()
        return mask, matcher.get_error()

    def drop(self, key: int) -> None:
        self._places.pop(key, None)


def _work(connection: Connection, matchers: Matchers) -> None:
    while True:
        method, arguments = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        if (answer := getattr(matchers, method)(*arguments)) is not None:
            connection.send(answer)


def _limit_resources() -> None:
    memory = psutil.Process().memory_info().vms + MAX_MEMORY
    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_STACK: MAX_STACK, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))


def _fork_workers(engine: Connection, tokenizer: LLTokenizer) -> None:
    while True:
        with Connection(recv_handle(engine)) as connection:
            if os.fork() == 0:
                try:
                    engine.close()
                    for number in (signal.SIGTERM, signal.SIGPROF):
                        signal.signal(number, signal.SIG_DFL)
                    _work(connection, Matchers(tokenizer))
                finally:
                    os._exit(0)


def main() -> None:
    engine = Connection(sys.stdin.fileno())
    text, size, eos_token_ids = engine.recv()
    try:
        tokenizer = LLTokenizer(text, n_vocab=size, eos_token=eos_token_ids)
    except ValueError as error:
        engine.send((set(), str(error)))
        return
    _limit_resources()
    # A panic's message may quote the grammar.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        engine.send((set(filter(tokenizer.is_special_token, range(size))), ""))
        _fork_workers(engine, tokenizer)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
        with contextlib.suppress(ChildProcessError):
            os.wait()  # With SIGCHLD ignored, this waits for all workers.
        os._exit(0)


if __name__ == "__main__":
    main()
