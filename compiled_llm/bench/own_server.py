"""A server in a process of its own, which sets its variables before it imports torch."""

import contextlib
import multiprocessing
import os
import socket
from collections.abc import Iterator

from compiled_llm.bench.serve_client import Client
from compiled_llm.config.engine_args import AsyncEngineArgs
from compiled_llm.config.server import ServerConfig


@contextlib.contextmanager
def own_server(args: AsyncEngineArgs, **variables: str) -> Iterator[Client]:
    """Yields a client, once the server is ready."""
    from compiled_llm.server.launch import listen, url_of

    # A mistake in the flags should show here, as one message, and not in the other process.
    args.create_engine_config()
    with listen("127.0.0.1", 0) as listener:
        client = Client(url_of(listener), args.build(ServerConfig).api_keys(), None)
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(args, listener, variables)
        )
        process.start()
    try:
        client.wait_until_ready()
        yield client
    finally:
        process.terminate()
        process.join()


def _serve(args: AsyncEngineArgs, listener: socket.socket, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    from compiled_llm.server.launch import serve
    from compiled_llm.server.service import running_engine as start

    if args.explicit_settings()["data_parallel_size"] > 1:
        from compiled_llm.replicas.deployment import deployed as start
    try:
        serve(args.build(ServerConfig), start(args), listener)
    except ValueError as error:
        raise SystemExit(f"the server cannot start: {error}") from None
