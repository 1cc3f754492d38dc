"""The endpoint's side of the calls on one replica, across that replica's deaths."""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from compiled_llm.replicas.calls import EVENTS, Mailbox, Method, Order, PromptBlocks, Result
from kv.events import Event

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5

# Takes the hashes of a prompt's blocks.
Learn = Callable[[list[int]], None]


class ReplicaLostError(Exception):
    """The replica died before the call had ended."""


class Link:
    def __init__(
        self,
        index: int,
        handle: Any,
        on_change: Callable[["Link"], None],
        on_events: Callable[[int, list[Event]], None],
    ) -> None:
        """`handle` is Serve's. `on_change` is called when `alive` has changed."""
        self.index = index
        self.alive = False
        self.deaths = 0
        self._handle = handle
        self._on_change, self._on_events = on_change, on_events
        self._numbers = itertools.count()
        # None tells a call that the replica is lost.
        self._calls: dict[int, Mailbox[Result | None]] = {}
        self._orders: Mailbox[Order] = Mailbox()

    @property
    def load(self) -> int:
        return len(self._calls)

    async def call(
        self, method: Method, *arguments: Any, learn: Learn | None = None
    ) -> AsyncGenerator[Any, None]:
        """Yields the call's values. Closing it cancels the call."""
        if not self.alive:
            raise ReplicaLostError
        number, inbox = next(self._numbers), Mailbox[Result | None]()
        self._calls[number] = inbox
        self._orders.put(Order(number, method, arguments))
        try:
            while True:
                for result in await inbox.take():
                    if result is None:
                        raise ReplicaLostError
                    if not isinstance(result.value, PromptBlocks):
                        yield result.value
                    elif learn:
                        learn(result.value.hashes)
                    if result.is_last:
                        return
        finally:
            if self._calls.pop(number, None):
                self._orders.put(Order(number, "cancel"))

    async def ask(self, method: Method, *arguments: Any, learn: Learn | None = None) -> Any:
        """For a call that has one value."""
        (value,) = [value async for value in self.call(method, *arguments, learn=learn)]
        return value

    async def keep_connected(self) -> None:
        """Runs until it is cancelled. Serve replaces a dead replica, and holds our next call until it has."""
        while True:
            session = uuid.uuid4().hex
            try:
                async with asyncio.TaskGroup() as group:
                    self._orders = Mailbox()
                    group.create_task(_endless(self._read(session)))
                    group.create_task(_endless(self._write(session)))
            except ExceptionGroup:
                logger.debug("No connection to replica %d.", self.index, exc_info=True)
                if self.alive:
                    self.deaths += 1
                    logger.warning("Replica %d died with %d open requests.", self.index, self.load)
            finally:
                self._disconnect()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _read(self, session: str) -> None:
        stream = self._handle.options(stream=True).results.remote(session)
        try:
            async for results in stream:
                if not self.alive:
                    self.alive = True
                    self._on_change(self)
                for result in results:
                    if result.call == EVENTS:
                        self._on_events(self.index, result.value)
                    elif inbox := (self._calls.pop if result.is_last else self._calls.get)(result.call, None):
                        inbox.put(result)
        finally:
            with contextlib.suppress(Exception):
                stream.cancel()

    async def _write(self, session: str) -> None:
        # One message at a time, so that no cancellation overtakes its call.
        while True:
            orders = await self._orders.take()
            await self._handle.command.remote(session, orders)

    def _disconnect(self) -> None:
        for inbox in self._calls.values():
            inbox.put(None)
        self._calls.clear()
        if self.alive:
            self.alive = False
            self._on_change(self)


async def _endless(work: Awaitable[None]) -> None:
    """Turns any end into an error. A task group would overlook a call that Serve has cancelled."""
    with contextlib.suppress(asyncio.CancelledError):
        await work
    task = asyncio.current_task()
    raise asyncio.CancelledError if task and task.cancelling() else ReplicaLostError
