"""The routes."""

import asyncio
import time
from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from compiled_llm.engine.step_thread import EngineDeadError
from compiled_llm.server.errors import ApiError
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.limits import parse_object
from compiled_llm.server.metrics import EngineCollector
from compiled_llm.server.protocol import Json
from compiled_llm.server.replies import Reply
from compiled_llm.server.transport import (
    RequireKey,
    error_response,
    json_response,
    read_body,
    send_events,
    while_connected,
)
from compiled_llm.tokenizer import HUGE_TEXT

# Leaves room for what a chat template adds.
_LARGE_BODY = HUGE_TEXT // 2


class _PostRoutes:
    """One ASGI app for the routes that take a body, which share one limit on open requests."""

    def __init__(self, frontend: Frontend, max_open: int) -> None:
        self.handlers: dict[str, Callable[[Json], Reply | Json]] = {
            **frontend.generators,
            "/tokenize": frontend.tokenize,
            "/detokenize": frontend.detokenize,
        }
        self._frontend = frontend
        self._max_open = max_open
        self._num_open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # A client that is slow to send its body takes no place in the queue.
            body = await read_body(Request(scope, receive), self._frontend.config.max_request_bytes)
            await while_connected(self._respond(body, scope, receive, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)

    async def _respond(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        if self._num_open >= self._max_open:
            raise ApiError(429, f"the server has {self._num_open} open requests, its limit; try again later")
        self._num_open += 1
        try:
            handler = self.handlers[scope["path"]]
            # Templates, tokenizing and grammars can take long, and running streams must not wait for them.
            result = await asyncio.get_running_loop().run_in_executor(
                self._frontend.llm.huge_text_executor if len(body) > _LARGE_BODY else None,
                lambda: handler(parse_object(body, "the body")),
            )
            if not isinstance(result, Reply):
                await json_response(result)(scope, receive, send)
            elif result.streams:
                await send_events(result, self._frontend.llm.submit(result.id, result.requests, True), send)
            else:
                await json_response(await self._frontend.answer(result))(scope, receive, send)
        finally:
            self._num_open -= 1


def create_app(frontend: Frontend, api_key: str | None, max_queued_requests: int) -> FastAPI:
    llm, started = frontend.llm, int(time.time())
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    if api_key is not None:
        app.add_middleware(RequireKey, key=api_key)

    assert llm.config.scheduler_config.max_num_seqs is not None
    posts = _PostRoutes(frontend, llm.config.scheduler_config.max_num_seqs + max_queued_requests)
    app.router.routes.extend(Route(path, posts, methods=["POST"]) for path in posts.handlers)

    registry = CollectorRegistry()
    registry.register(EngineCollector(llm, frontend.model_names[0]))
    ProcessCollector(registry=registry)

    @app.get("/v1/models")
    async def models() -> Response:
        card: Json = {"object": "model", "created": started, "owned_by": "compiled-llm"}
        card["max_model_len"] = llm.config.model_config.max_model_len
        return json_response(
            {"object": "list", "data": [{"id": name} | card for name in frontend.listed_models]}
        )

    @app.get("/health")
    async def health() -> Response:
        try:
            await llm.check_health()
        except EngineDeadError as error:
            return error_response(error)
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": version("compiled-llm")})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']!r:.200}: {error.detail}"
        response = error_response(ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    return app
