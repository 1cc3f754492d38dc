"""The routes."""

from importlib.metadata import version
from types import SimpleNamespace

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.server.access import Access
from compiled_llm.server.errors import ApiError
from compiled_llm.server.openai.frontend import Frontend
from compiled_llm.server.service import EngineService, Service
from compiled_llm.server.transport import error_response, json_response, read_body, while_connected


class _PostRoutes:
    """One ASGI app for the routes that take a body, which share one limit on open requests."""

    def __init__(self, service: Service, max_open: int) -> None:
        self._service = service
        self._max_open = max_open
        self._num_open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # A client that is slow to send its body takes no place in the queue.
            body = await read_body(Request(scope, receive), self._service.offer.max_request_bytes)
            await while_connected(self._respond(scope, body, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)

    async def _respond(self, scope: Scope, body: bytes, send: Send) -> None:
        if self._num_open >= self._max_open:
            raise ApiError(429, f"the server has {self._num_open} open requests, its limit; try again later")
        self._num_open += 1
        try:
            await self._service.respond(scope["path"], body, send, scope.get("tenant", 0))
        finally:
            self._num_open -= 1


def create_app(source: Frontend | Service, access: Access | None, max_queued_requests: int) -> FastAPI:
    service = EngineService(source) if isinstance(source, Frontend) else source
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        middleware=(access or Access()).middleware(),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    posts = _PostRoutes(service, service.offer.max_num_seqs + max_queued_requests)
    app.router.routes.extend(Route(path, posts, methods=["POST"]) for path in service.offer.post_paths)
    process = ProcessCollector(registry=None)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": service.offer.models})

    @app.get("/health")
    async def health() -> Response:
        try:
            await service.check_health()
        except EngineDeadError as error:
            return error_response(error)
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": version("compiled-llm")})

    @app.get("/metrics")
    async def metrics() -> Response:
        families = [*await service.metrics(), *process.collect()]
        text = generate_latest(SimpleNamespace(collect=lambda: families))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']!r:.200}: {error.detail}"
        response = error_response(ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    return app
