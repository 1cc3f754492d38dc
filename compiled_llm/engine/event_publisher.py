"""Publishes the changes to the prefix cache over ZeroMQ, as vLLM does."""

import contextlib
import itertools
import logging
import threading
import time
from collections import deque

import msgpack
import zmq

from compilation.errors import ConfigError
from compiled_llm.config.kv_events import KVEventsConfig
from kv.events import Event

logger = logging.getLogger(__name__)

_OWN_HOSTS = ("*", "0.0.0.0", "[::]", "127.0.0.1", "[::1]")
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_LINGER_MS = 1000


class EventPublisher:
    """`publish` never waits. A slow subscriber sees a gap in the numbers, and asks for a replay."""

    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        self._topic, self._rank = config.topic.encode(), rank
        self._numbers = itertools.count()
        # Each with its number.
        self._batches: deque[tuple[int, bytes]] = deque(
            maxlen=config.buffer_steps if config.replay_endpoint else 0
        )
        self._context = zmq.Context()
        self._context.linger = _LINGER_MS
        try:
            self._socket = self._open(zmq.PUB, config.endpoint, config.hwm)
            if config.replay_endpoint:
                replays = self._open(zmq.ROUTER, config.replay_endpoint, config.buffer_steps + 1)
                threading.Thread(target=self._replay, args=(replays,), name="kv-replay", daemon=True).start()
        except BaseException:
            self._context.destroy(0)
            raise

    def publish(self, events: list[Event]) -> None:
        number, payload = next(self._numbers), msgpack.packb([time.time(), events, self._rank])
        self._batches.append((number, payload))
        frames = [self._topic, number.to_bytes(8), payload]
        try:
            while frames:
                self._socket.send(frames[0], zmq.SNDMORE if len(frames) > 1 else 0)
                del frames[0]
        except KeyboardInterrupt:  # The next batch would become part of this message.
            if 0 < len(frames) < 3:
                self._socket.send_multipart(frames)
            raise

    def close(self) -> None:
        self._socket.close()
        self._context.term()  # which waits for the thread of replays to close its socket

    def _open(self, kind: int, endpoint: str, most_queued: int) -> zmq.Socket[bytes]:
        address, socket = _for_rank(endpoint, self._rank), self._context.socket(kind)
        socket.sndhwm, socket.maxmsgsize, socket.ipv6 = most_queued, 4096, "[" in address
        host = address.removeprefix("tcp://").rpartition(":")[0]
        binds = kind == zmq.ROUTER or address.startswith("ipc://") or host in _OWN_HOSTS
        try:
            (socket.bind if binds else socket.connect)(address)
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(f"kv_events_config cannot use {address}: {error}") from None
        what = "replayed" if kind == zmq.ROUTER else "published" if binds else "sent to a subscriber"
        logger.info("KV events are %s at %s.", what, socket.getsockopt_string(zmq.LAST_ENDPOINT))
        return socket

    def _replay(self, socket: zmq.Socket[bytes]) -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                *envelope, first = socket.recv_multipart()
                if len(first) == 8:
                    for number, payload in self._batches.copy():
                        if number >= int.from_bytes(first):
                            socket.send_multipart([*envelope, self._topic, number.to_bytes(8), payload])
                    socket.send_multipart([*envelope, b"", _END_OF_REPLAY, b""])


def _for_rank(endpoint: str, rank: int) -> str:
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{rank}" if rank else endpoint
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{int(port) and int(port) + rank}"
