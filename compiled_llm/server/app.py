"""The HTTP application of a service that has started."""

import asyncio
from functools import cache
from importlib.metadata import version
from types import SimpleNamespace

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest
from pydantic import BaseModel
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.chat.conversation import Json
from compiled_llm.config.server import ServerConfig
from compiled_llm.server import openapi
from compiled_llm.server.access import Access
from compiled_llm.server.admin import ACTIONS, Action, IsSleeping
from compiled_llm.server.errors import ApiError
from compiled_llm.server.frontend import Frontend, no_such_model
from compiled_llm.server.limits import parse_object
from compiled_llm.server.responses import store
from compiled_llm.server.routes import ROUTES
from compiled_llm.server.service import EngineService, Service
from compiled_llm.server.transport import (
    error_response,
    json_response,
    read_body,
    send_error,
    send_json,
    while_connected,
)


class _PostRoutes:
    """One ASGI app for the routes that take a body, which share one limit on open requests."""

    def __init__(self, service: Service, responses: store.Store, max_open: int) -> None:
        self._service = service
        self._responses = responses
        self._max_open = max_open
        self._num_open = 0
        self._administering = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # A client that is slow to send its body takes no place in the queue.
            body = await read_body(Request(scope, receive), self._service.offer.max_request_bytes)
            await while_connected(self._respond(scope, body, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await send_error(error, scope["path"], send)

    async def _respond(self, scope: Scope, body: bytes, send: Send) -> None:
        if self._num_open >= self._max_open:
            raise ApiError(429, f"the server has {self._num_open} open requests, its limit; try again later")
        self._num_open += 1
        path, tenant = scope["path"], scope.get("tenant", 0)
        try:
            if path in ACTIONS:
                # An operator who hangs up must not leave an action half done.
                await send_json(await asyncio.shield(self._administer(_read_action(scope, body))), send)
            elif path == store.PATH:
                await self._responses.respond(body, send, tenant)
            else:
                await self._service.respond(path, body, send, tenant)
        finally:
            self._num_open -= 1

    async def _administer(self, action: Action) -> Json:
        async with self._administering:
            answer, _ = await self._service.administer(action)
        return answer


def _require_first_key(scope: Scope) -> None:
    if scope.get("key_number") != 0:
        raise ApiError(403, "only the first of the server's API keys may use this route")


def _read_action(scope: Scope, body: bytes) -> Action:
    """vLLM takes some of these values from the query, and others from the body."""
    _require_first_key(scope)
    query = QueryParams(scope["query_string"])
    values = {name: query.getlist(name) if name == "tags" else query[name] for name in query}
    return ACTIONS[scope["path"]].read(values | parse_object(body or b"{}", "the body"))


def create_app(source: Frontend | Service, access: Access | None, options: ServerConfig) -> FastAPI:
    service = EngineService(source) if isinstance(source, Frontend) else source
    access = access or Access()
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        middleware=access.middleware(),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    bodies: dict[str, tuple[type[BaseModel], str]] = {
        path: (each.body, each.summary) for path, each in ROUTES.items()
    }
    if options.enable_admin_routes:
        bodies |= {path: (action, action.__doc__ or "") for path, action in ACTIONS.items()}

        @app.get("/is_sleeping")
        async def is_sleeping(request: Request) -> Response:
            _require_first_key(request.scope)
            return json_response((await service.administer(IsSleeping()))[0])

    responses = store.Store(service, options.max_stored_response_bytes)
    posts = _PostRoutes(service, responses, service.offer.max_num_seqs + options.max_queued_requests)
    app.router.routes.extend(Route(path, posts, methods=["POST"]) for path in bodies)
    _add_lookups(app, service, responses)
    _add_status(app, service)
    document = cache(lambda: openapi.describe(app, bodies, options.root_path.rstrip("/"), bool(access.keys)))

    @app.get("/openapi.json", include_in_schema=False)
    def describe() -> Response:
        return json_response(document())

    @app.exception_handler(ApiError)
    @app.exception_handler(EngineDeadError)
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']!r:.200}: {error.detail}"
        response = error_response(ApiError(error.status_code, message), request.scope)
        response.headers.update(error.headers or {})
        return response

    return app


def _add_lookups(app: FastAPI, service: Service, responses: store.Store) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = service.offer.models
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards, **page})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        cards = {card["id"]: card for card in service.offer.models}
        if name not in cards:
            raise no_such_model(name, list(cards))
        return json_response(cards[name])

    @app.get("/v1/responses/{response_id}")
    async def show_response(request: Request, response_id: str) -> Response:
        return Response(
            responses.get(request.scope.get("tenant", 0), response_id), media_type="application/json"
        )

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        responses.delete(request.scope.get("tenant", 0), response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_status(app: FastAPI, service: Service) -> None:
    process = ProcessCollector(registry=None)

    @app.get("/health")
    async def health() -> Response:
        await service.check_health()
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": version("compiled-llm")})

    @app.get("/metrics")
    async def metrics() -> Response:
        families = [*await service.metrics(), *process.collect()]
        text = generate_latest(SimpleNamespace(collect=lambda: families))
        return Response(text, media_type=CONTENT_TYPE_LATEST)
