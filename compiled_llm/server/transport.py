"""The HTTP side of a request: its body, its client's presence, and the bytes of its reply."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Send

from compiled_llm.api.step_thread import OutputStream
from compiled_llm.requests.outputs import RequestOutput
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.large_json import COMPACT, Writer, encode, off_loop, paced
from compiled_llm.server.openai.protocol import Json
from compiled_llm.server.openai.replies import Reply

_MESSAGE_BYTES = 2**18
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Json, status: int = 200) -> Response:
    return Response(COMPACT.encode(body), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(error: Exception) -> Response:
    failure = as_api_error(error)
    return json_response(failure.body(), failure.status)


async def send_response(response: Response, send: Send) -> None:
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body})


async def send_json(body: Json, send: Send) -> None:
    """For a body of any size."""
    pieces = await encode(body)
    headers = [(b"content-length", b"%d" % sum(map(len, pieces))), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_pieces(pieces, send, more_body=False)


async def _send_pieces(pieces: list[bytes], send: Send, more_body: bool) -> None:
    """Joins only a message's worth at a time, since many pieces may be the same object."""
    joined = bytearray()
    for piece in pieces:
        if len(joined) >= _MESSAGE_BYTES:
            await send({"type": "http.response.body", "body": bytes(joined), "more_body": True})
            joined.clear()
            # Sending to a fast reader never waits.
            await asyncio.sleep(0)
        joined += piece
    await send({"type": "http.response.body", "body": bytes(joined), "more_body": more_body})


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
    try:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for outputs in stream:
            if reply.is_large(outputs):
                await _send_pieces(await off_loop(partial(_large_events, reply, outputs)), send, True)
            else:
                events = "".join([_event(chunk) for output in outputs for chunk in reply.chunks(output)])
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        last = _event(reply.usage_chunk()) if reply.options.include_usage else ""
    except Exception as error:
        # The status has been sent, so the failure becomes an event.
        last = _event(as_api_error(error).body())
    finally:
        stream.abort()
    await _end_events(last, send)


async def fail_events(error: Json, send: Send) -> None:
    """Ends a stream that has begun."""
    await _end_events(_event(error), send)


async def _end_events(last: str, send: Send) -> None:
    await send({"type": "http.response.body", "body": f"{last}data: [DONE]\n\n".encode()})


def _large_events(reply: Reply, outputs: list[RequestOutput]) -> list[bytes]:
    writer = Writer()
    chunks = paced(chunk for output in outputs for chunk in reply.chunks(output))
    return [piece for chunk in chunks for piece in (b"data: ", *writer.pieces(chunk), b"\n\n")]


def _event(data: Json) -> str:
    return f"data: {COMPACT.encode(data)}\n\n"
