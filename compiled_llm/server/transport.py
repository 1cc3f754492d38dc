"""The HTTP side of a request: its body, its client's presence, and the bytes of its reply."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from compiled_llm.api.step_thread import OutputStream
from compiled_llm.chat.conversation import Json
from compiled_llm.requests.outputs import RequestOutput
from compiled_llm.server.dialects import ANTHROPIC, Dialect, dialect_of
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.large_json import COMPACT, Writer, encode, off_loop, paced
from compiled_llm.server.reply import Outcome, Reply

_MESSAGE_BYTES = 2**18
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Json, status: int = 200) -> Response:
    return Response(COMPACT.encode(body), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    """Anthropic's clients share some routes with OpenAI's, and show themselves by a header."""
    is_anthropic = "anthropic-version" in Headers(scope=scope)
    failure, dialect = as_api_error(error), ANTHROPIC if is_anthropic else dialect_of(scope["path"])
    return json_response(dialect.error_body(failure), failure.status)


async def send_error(error: Exception, path: str, send: Send) -> None:
    failure = as_api_error(error)
    if failure.events:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _end_events(failure.events, dialect_of(path), Outcome(failure), send)
        return
    response = json_response(dialect_of(path).error_body(failure), failure.status)
    await send({"type": "http.response.start", "status": failure.status, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "outcome": Outcome(failure)})


async def send_json(body: Json, send: Send, outcome: Outcome | None = None) -> None:
    """For a body of any size."""
    pieces = await encode(body)
    headers = [(b"content-length", b"%d" % sum(map(len, pieces))), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_pieces(pieces, send, more_body=False, outcome=outcome)


async def _send_pieces(pieces: list[bytes], send: Send, **last: Any) -> None:
    """Joins only a message's worth at a time, since many pieces may be the same object."""
    joined = bytearray()
    for piece in pieces:
        if len(joined) >= _MESSAGE_BYTES:
            await send({"type": "http.response.body", "body": bytes(joined), "more_body": True})
            joined.clear()
            # Sending to a fast reader never waits.
            await asyncio.sleep(0)
        joined += piece
    await send({"type": "http.response.body", "body": bytes(joined), **last})


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is larger than {limit} bytes, the server's max_request_bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels the work if the client leaves. The body must have been read."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(departure())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def send_events(reply: Reply, stream: OutputStream, send: Send) -> None:
    """Server-sent events, straight to the connection: this runs for every token, beside the model."""
    dialect, failure = reply.dialect, None
    try:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for outputs in stream:
            if reply.is_large(outputs):
                await _send_pieces(
                    await off_loop(partial(_large_events, reply, outputs)), send, more_body=True
                )
            elif events := _events([chunk for output in outputs for chunk in reply.chunks(output)], dialect):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        last = reply.last_chunks()
    except Exception as error:
        # The status has been sent, so the failure becomes an event.
        last = reply.failure_chunks(failure := as_api_error(error))
    finally:
        stream.abort()
    await _end_events(last, dialect, reply.outcome(failure), send)


async def fail_events(error: ApiError, path: str, num_earlier: int, send: Send) -> None:
    """Ends a stream that has begun."""
    dialect = dialect_of(path)
    await _end_events([dialect.error_event(error, num_earlier)], dialect, Outcome(error), send)


async def _end_events(last: list[Json], dialect: Dialect, outcome: Outcome, send: Send) -> None:
    body = (_events(last, dialect) + dialect.end_of_stream).encode()
    await send({"type": "http.response.body", "body": body, "outcome": outcome})


def _large_events(reply: Reply, outputs: list[RequestOutput]) -> list[bytes]:
    writer, head = Writer(), reply.dialect.event_head
    chunks = paced(chunk for output in outputs for chunk in reply.chunks(output))
    return [piece for chunk in chunks for piece in (head(chunk).encode(), *writer.pieces(chunk), b"\n\n")]


def _events(chunks: list[Json], dialect: Dialect) -> str:
    return "".join([f"{dialect.event_head(chunk)}{COMPACT.encode(chunk)}\n\n" for chunk in chunks])
