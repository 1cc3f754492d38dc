"""A replica's side of its calls."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

from starlette.types import Message

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.engine.request import Request
from compiled_llm.replicas.calls import EVENTS, Mailbox, Order, PromptBlocks, Result
from compiled_llm.server.errors import as_api_error
from compiled_llm.server.service import EngineService
from compiled_llm.server.transport import send_error
from kv.events import Event, block_hash

# Events need no message of their own, unless no other has come for so long.
_EVENT_SECONDS = 0.25


class Host:
    """Serves one session at a time. A new one cancels what the last has left."""

    def __init__(self, service: EngineService) -> None:
        self._service = service
        self._session: str | None = None
        self._outbox: Mailbox[Result] = Mailbox()
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def results(self, session: str) -> AsyncGenerator[list[Result], None]:
        """The first list is empty, and says that the session has begun."""
        self._cancel_all()
        self._session, self._outbox = session, Mailbox()
        outbox, events = self._outbox, deque[list[Event]]()
        timer = asyncio.create_task(_hurry(outbox, events))
        try:
            await self._service.check_health()
            await self._service.watch_blocks(events.append)
            yield []
            while True:
                items = await outbox.take()
                # A dead engine's errors must not reach the clients, whom another replica can still serve.
                await self._service.check_health()
                yield [*_drained(events), *items]
        finally:
            timer.cancel()
            if self._session == session:
                self._session = None
                self._cancel_all()

    async def command(self, session: str, orders: list[Order]) -> None:
        if session != self._session:
            raise EngineDeadError("the replica has started again")
        for order in orders:
            if order.method != "cancel":
                self._start(order)
            elif task := self._calls.get(order.call):
                task.cancel()

    def _start(self, order: Order) -> None:
        task = self._calls[order.call] = asyncio.create_task(self._run(order, self._outbox))
        task.add_done_callback(lambda _: self._calls.pop(order.call))

    async def _run(self, order: Order, outbox: Mailbox[Result]) -> None:
        async def send(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            outbox.put(Result(order.call, message, is_last))

        def describe(request: Request) -> None:
            hashes = list(map(block_hash, self._service.prompt_blocks(request)))
            outbox.put_along(Result(order.call, PromptBlocks(hashes), False))

        try:
            if order.method == "respond":
                path, body, tenant = order.arguments
                await self._service.respond(path, body, send, tenant, describe)
            else:
                more = [describe] if order.method in ("answer", "prefill") else []
                value = await getattr(self._service, order.method)(*order.arguments, *more)
                outbox.put(Result(order.call, value, True))
        except Exception as error:
            if order.method == "respond":
                await send_error(error, order.arguments[0], send)
            elif order.method == "control" and isinstance(error, ValueError):
                outbox.put(Result(order.call, ValueError(str(error)), True))
            else:
                outbox.put(Result(order.call, as_api_error(error), True))

    def _cancel_all(self) -> None:
        for task in self._calls.values():
            task.cancel()


async def _hurry(outbox: Mailbox[Result], events: deque[list[Event]]) -> None:
    while True:
        await asyncio.sleep(_EVENT_SECONDS)
        if events:
            outbox.put(Result(EVENTS, [], False))


def _drained(events: deque[list[Event]]) -> list[Result]:
    """The engine's thread may add more meanwhile. The router needs no tokens."""
    batches = [events.popleft() for _ in range(len(events))]
    brief = [{key: each.get(key) for key in ("type", "block_hashes")} for batch in batches for each in batch]
    return [Result(EVENTS, brief, False)] if brief else []
