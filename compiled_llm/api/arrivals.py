"""Keeps requests and changes of weights in the order of their calls, though tokenizing takes time."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future


class Arrivals:
    """Calls that have not reached the engine yet, from any event loop. Only requests overtake each other."""

    def __init__(self) -> None:
        self._requests: set[Future[None]] = set()
        self._changes: set[Future[None]] = set()

    @contextlib.contextmanager
    def arriving(self, *, is_change: bool) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yields what to await just before handing the call to the engine, which must happen inside."""
        earlier = [*self._changes, *self._requests] if is_change else [*self._changes]
        handed_over: Future[None] = Future()
        handed_over.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it

        async def its_turn() -> None:
            for other in earlier:
                await asyncio.wrap_future(other)

        peers = self._changes if is_change else self._requests
        peers.add(handed_over)
        try:
            yield its_turn
        finally:
            peers.remove(handed_over)
            handed_over.set_result(None)
