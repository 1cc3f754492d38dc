"""A replica's side of its calls."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.types import Message

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.replicas.calls import Command, Mailbox, Result
from compiled_llm.server.errors import as_api_error
from compiled_llm.server.service import Service
from compiled_llm.server.transport import error_response, send_response


class Host:
    """Serves one session at a time. A new one cancels what the last has left."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._session: str | None = None
        self._outbox: Mailbox[Result] = Mailbox()
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def results(self, session: str) -> AsyncGenerator[list[Result], None]:
        """The first list is empty, and says that the session has begun."""
        self._cancel_all()
        self._session, self._outbox = session, Mailbox()
        outbox = self._outbox
        try:
            await self._service.check_health()
            yield []
            while True:
                items = await outbox.take()
                # A dead engine's errors must not reach the clients, whom another replica can still serve.
                await self._service.check_health()
                yield items
        finally:
            if self._session == session:
                self._session = None
                self._cancel_all()

    async def command(self, session: str, commands: list[Command]) -> None:
        if session != self._session:
            raise EngineDeadError("the replica has started again")
        for command in commands:
            if command.method != "cancel":
                self._start(command)
            elif task := self._calls.get(command.call):
                task.cancel()

    def _start(self, command: Command) -> None:
        task = self._calls[command.call] = asyncio.create_task(self._run(command, self._outbox))
        task.add_done_callback(lambda _: self._calls.pop(command.call))

    async def _run(self, command: Command, outbox: Mailbox[Result]) -> None:
        async def send(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            outbox.put(Result(command.call, message, is_last))

        try:
            if command.method == "respond":
                path, body, tenant = command.arguments
                await self._service.respond(path, body, send, tenant)
            else:
                value = await getattr(self._service, command.method)(*command.arguments)
                outbox.put(Result(command.call, value, True))
        except Exception as error:
            if command.method == "respond":
                await send_response(error_response(error), send)
            else:
                outbox.put(Result(command.call, as_api_error(error), True))

    def _cancel_all(self) -> None:
        for task in self._calls.values():
            task.cancel()
