"""The life of the server's process: bind, start the engine, serve, drain.

HTTP runs on a thread of its own from the first moment, so that /health answers while the main thread, which
gets the signals, starts the engine.
"""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from compilation.errors import ConfigError
from compilation.report import following_phases
from compiled_llm.api.start_clock import longer_start
from compiled_llm.config.server import ServerConfig
from compiled_llm.server.access import Access, is_loopback
from compiled_llm.server.app import create_app
from compiled_llm.server.errors import ApiError
from compiled_llm.server.observing import Observed, Observer, access_logger, log_access
from compiled_llm.server.service import Service
from compiled_llm.server.tracing import tracing
from compiled_llm.server.transport import error_response, json_response

logger = logging.getLogger(__name__)

# After the drain, for the errors of unfinished requests to reach their clients.
_FLUSH_SECONDS = 3
# A signal that another thread takes does not wake the main one.
_POLL_SECONDS = 0.1


class _Gate:
    """Until the service has started, /health says how far it has come, and other requests wait."""

    def __init__(self) -> None:
        self.phase = "config"
        self.service: Service | None = None
        self.is_settled = asyncio.Event()
        self._app: ASGIApp | None = None

    async def open(self, service: Service, app: ASGIApp) -> None:
        self.service, self._app = service, app
        self.is_settled.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None and scope["path"] == "/health":
            error = ApiError(503, f"the server is starting, and has reached the phase {self.phase!r}")
            await json_response(error.body() | {"phase": self.phase}, 503)(scope, receive, send)
            return
        await self.is_settled.wait()
        await (self._app or error_response(ApiError(503, "the server did not start"), scope))(
            scope, receive, send
        )


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, gate: _Gate, drain_seconds: float) -> None:
        super().__init__(config)
        self.loop: Future[asyncio.AbstractEventLoop] = Future()
        self._gate = gate
        self._drain_seconds = drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.loop.set_result(asyncio.get_running_loop())

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._gate.service and self._gate.service.errored)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.is_settled.set()
        seconds = 0.0
        if service := self._gate.service:
            seconds = 0 if service.errored else self._drain_seconds
            logger.info("Shutting down. Open requests have %g s to finish.", seconds)
            asyncio.get_running_loop().call_later(seconds, service.shutdown)
        self.config.timeout_graceful_shutdown = int(seconds) + _FLUSH_SECONDS
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ValueError(
            f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port"
        ) from None
    # Connections inherit this. Without it, a token may wait for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def access_of(options: ServerConfig, address: str) -> Access:
    return Access(
        options.api_keys(), options.allowed_origins, options.host.lower() if is_loopback(address) else None
    )


def serve(options: ServerConfig, starting: AbstractContextManager[Service], listener: socket.socket) -> None:
    """Returns after SIGTERM, raises again after Ctrl-C, and exits with status 1 if the engine fails."""
    access, gate = access_of(options, listener.getsockname()[0]), _Gate()
    url = url_of(listener, "https" if options.ssl_certfile else "http")
    with contextlib.ExitStack() as stack:
        observers: list[Observer] = []
        if not options.disable_uvicorn_access_log:
            observers.append(partial(log_access, as_json=options.access_log_format == "json"))
        if options.otlp_traces_endpoint:
            observers.append(stack.enter_context(tracing(options.otlp_traces_endpoint)))
        config = _configure(Observed(gate, observers, options.root_path), options)
        server = _Server(config, gate, options.shutdown_timeout)
        running = stack.enter_context(ThreadPoolExecutor(1, "http")).submit(server.run, [listener])
        stack.callback(setattr, server, "should_exit", True)
        loop = _result(server.loop, running)
        logger.info("Listening on %s; starting the engine.", url)

        with longer_start("server"):
            with following_phases(partial(setattr, gate, "phase")):
                service = stack.enter_context(starting)
            app = create_app(service, access, options)
            # A full collection over all of torch's objects would stall every stream.
            gc.freeze()
            _result(asyncio.run_coroutine_threadsafe(service.start(), loop), running)
            # From before the first request, so that a signal cuts none short.
            stack.enter_context(_draining_on_signals(server))
            _result(asyncio.run_coroutine_threadsafe(gate.open(service, app), loop), running)
        logger.info("Serving %s on %s", service.offer.models[0]["id"], url)
        _result(running, running)
    if service.errored:
        raise SystemExit(1)


def _configure(app: ASGIApp, options: ServerConfig) -> uvicorn.Config:
    level = options.uvicorn_log_level
    if level in ("debug", "trace"):
        logging.getLogger("uvicorn").addHandler(logging.StreamHandler())
    elif level != "info":
        access_logger.setLevel(level.upper())
    tls = {
        name: getattr(options, name)
        for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs")
    }
    config = uvicorn.Config(
        app, log_config=None, log_level=level, access_log=False, lifespan="off", ws="none", **tls
    )
    try:
        config.load()
    except OSError as error:
        files = ", ".join(path for path in tls.values() if isinstance(path, str))
        raise ConfigError(f"cannot set up TLS from {files}: {error}") from None
    return config


def _result(future: Future[Any], running: Future[None]) -> Any:
    """Raises instead if the HTTP thread ends first."""
    while not wait([future], _POLL_SECONDS).done:
        if running.done() and not future.done():
            raise running.exception() or RuntimeError("the HTTP server ended while it was starting")
    return future.result()


@contextlib.contextmanager
def _draining_on_signals(server: _Server) -> Iterator[None]:
    received = []

    def drain(number: int, frame: Any) -> None:
        received.append(number)
        server.handle_exit(number, frame)

    signal.signal(signal.SIGTERM, drain)
    earlier = signal.signal(signal.SIGINT, drain)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
    if signal.SIGINT in received:
        raise KeyboardInterrupt
