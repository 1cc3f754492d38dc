"""The life of the server's process: bind, start the engine, serve, drain."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import AbstractContextManager

import uvicorn

from compiled_llm.config.server import ServerConfig
from compiled_llm.server.access import Access, is_loopback
from compiled_llm.server.app import create_app
from compiled_llm.server.service import Service

logger = logging.getLogger(__name__)

# After the drain, for the errors of unfinished requests to reach their clients.
_FLUSH_SECONDS = 3


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, drain_seconds: float) -> None:
        super().__init__(config)
        self._service = service
        self._drain_seconds = drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._service.start()
        await super().startup(sockets)
        assert sockets
        logger.info("Serving %s on %s", self._service.offer.models[0]["id"], url_of(sockets[0]))

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.errored

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = 0 if self._service.errored else self._drain_seconds
        logger.info("Shutting down. Open requests have %g s to finish.", seconds)
        asyncio.get_running_loop().call_later(seconds, self._service.shutdown)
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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(options: ServerConfig, starting: AbstractContextManager[Service], listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, and exits with status 1 if the engine fails."""
    loopback_host = options.host.lower() if is_loopback(listener.getsockname()[0]) else None
    access = Access(options.api_keys(), options.allowed_origins, loopback_host)
    with starting as service:
        app = create_app(service, access, options.max_queued_requests)
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
        server = _Server(config, service, options.shutdown_timeout)
        # uvicorn raises a signal again once it has drained, which by default would kill the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        # A full collection over all of torch's objects would stall every stream.
        gc.freeze()
        server.run([listener])
    if service.errored:
        raise SystemExit(1)
