"""The life of the server's process: bind, start the engine, serve, drain."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket

import uvicorn

from compilation.option_types import ConfigError
from compiled_llm.async_llm import AsyncLLM
from compiled_llm.config import ServerConfig
from compiled_llm.engine_args import EngineArgs
from compiled_llm.inputs import RequestError
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from model_executor.checkpoint import CheckpointError

logger = logging.getLogger(__name__)

# After the drain, for the errors of unfinished requests to reach their clients.
_FLUSH_SECONDS = 3


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: AsyncLLM, drain_seconds: float) -> None:
        super().__init__(config)
        self._llm = llm
        self._drain_seconds = drain_seconds

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._llm.errored

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = 0 if self._llm.errored else self._drain_seconds
        logger.info("Shutting down. Open requests have %g s to finish.", seconds)
        asyncio.get_running_loop().call_later(seconds, self._llm.shutdown)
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


def serve(args: EngineArgs, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, and exits with status 1 if the engine fails."""
    options = args.build(ServerConfig)
    key = api_key(options)
    frontend = Frontend(args)
    with frontend.llm as llm:
        _load_chat_tokenizer(llm)
        app = create_app(frontend, key, options.max_queued_requests)
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
        server = _Server(config, llm, options.shutdown_timeout)
        # uvicorn raises a signal again once it has drained, which by default would kill the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        # A full collection over all of torch's objects would stall every stream.
        gc.freeze()
        logger.info("Serving %s on %s", frontend.model_names[0], url_of(listener))
        server.run([listener])
    if llm.errored:
        raise SystemExit(1)


def api_key(options: ServerConfig) -> str | None:
    """Stripped, since a key from a file often ends in a newline, which no header can."""
    key = options.api_key or os.environ.get("COMPILED_LLM_API_KEY")
    if key is not None and not key.strip():
        raise ConfigError("COMPILED_LLM_API_KEY is empty; give it a value, or unset it")
    return key and key.strip()


def _load_chat_tokenizer(llm: AsyncLLM) -> None:
    """Transformers takes seconds to import, which would stall the streams beside the first chat request."""
    try:
        with contextlib.suppress(RequestError):  # There is no tokenizer.
            _ = llm.requests.tokenizer_for("chat").transformers_tokenizer
    except CheckpointError as error:
        logger.warning("Chat requests will fail: %s", error)
