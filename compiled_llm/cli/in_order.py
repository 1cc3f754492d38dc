"""Runs the requests of `generate`, and prints their outputs in order as they finish."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from compilation.progress import progress
from compiled_llm.requests.outputs import RequestOutput

if TYPE_CHECKING:
    from compiled_llm.engine.engine import Engine
    from compiled_llm.engine.request import Request

logger = logging.getLogger(__name__)


def failure_of(output: RequestOutput) -> str | None:
    return next((str(each.stop_reason) for each in output.outputs if each.finish_reason == "error"), None)


def print_in_order(engine: "Engine", requests: list["Request"], show: Callable[[RequestOutput], str]) -> None:
    """If it is cut short, it also prints the outputs that had finished out of turn."""
    finished: dict[int, RequestOutput] = {}
    turn, start_time = 0, time.monotonic()

    def keep(output: RequestOutput) -> None:
        if all(completion.finish_reason != "abort" for completion in output.outputs):
            finished[output.prompt_index] = output
            bar.update()

    def write(index: int) -> None:
        bar.write(show(finished.pop(index)), file=sys.stdout)
        sys.stdout.flush()

    for request in requests:
        engine.add(request, keep)
    with (
        _deferred_signals() as signals,
        progress(None, "Generating", "prompt", total=len(requests), miniters=0, smoothing=0) as bar,
    ):
        try:
            while engine.has_requests and not signals:
                engine.step()
                while turn in finished:
                    write(turn)
                    turn += 1
                rate = engine.stats.generation_tokens / (time.monotonic() - start_time)
                bar.set_postfix_str(f"{rate:.1f} output tokens/s", refresh=False)
                bar.update(0)
        finally:
            num_written = turn + len(finished)
            for index in sorted(finished):
                write(index)
        if turn < len(requests):
            message = "Stopped with %d of %d outputs written. The first that is missing is number %d."
            logger.warning(message, num_written, len(requests), turn + 1)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C or SIGTERM takes effect on leaving, so that it cuts no line in two. A second does not wait."""
    received: list[int] = []

    def defer(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, defer))
        yield received
    if received:
        signal.raise_signal(received[0])
