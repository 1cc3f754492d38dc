"""What the nodes of a replica say to each other, over ZeroMQ.

Messages to and from ranks are pickles, so whoever can send one can run code. Every connection is therefore
authenticated and encrypted by CURVE, with keys that follow from a secret which the nodes share.
"""

import hashlib
import ipaddress
import json
import logging
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from compilation.errors import ConfigError
from compiled_llm.config import environment
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.executor.interface import SILENCE_SECONDS

logger = logging.getLogger(__name__)

JOINING_SECONDS = 600
# The kinds of message. Those of ranks go in pieces, so that a large one is not mistaken for silence.
HELLO, WELCOME, REFUSED, ALIVE, PIECE, LAST_PIECE, FAILED, STOP = (bytes([kind]) for kind in range(8))
_PIECE_BYTES, _MOST_FRAME_BYTES = 1 << 20, 4 << 20
_SHORTEST_SECRET = 16
_KEY_VARIABLE = "COMPILED_LLM_NODE_KEY"
_LINGER_MS = 500


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


class Sockets:
    """Makes sockets that only holders of the secret can talk to, and closes them all."""

    def __init__(self) -> None:
        self._server, self._client = _key_pairs()
        self._context = zmq.Context()
        self._authenticator: ThreadAuthenticator | None = None

    def listening(self, kind: int, host: str, port: int | str) -> zmq.Socket[bytes]:
        if self._authenticator is None:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.configure_curve_callback(credentials_provider=self)
            self._authenticator.start()
        made = self._socket(kind, self._server, host)
        made.curve_server = True
        made.bind(_endpoint(host, port))
        return made

    def watched(self, kind: int, host: str, port: int) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        """A connection, and a socket that can be read once that has been lost or turned away."""
        made = self._socket(kind, self._client, host)
        made.curve_serverkey = self._server.public
        made.heartbeat_ivl, made.heartbeat_timeout = 500, 1000 * SILENCE_SECONDS
        monitor = made.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        made.connect(_endpoint(host, port))
        return made, monitor

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator asks this about each client."""
        return key == self._client.public

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.destroy(_LINGER_MS)

    def _socket(self, kind: int, keys: KeyPair, host: str) -> zmq.Socket[bytes]:
        made = self._context.socket(kind)
        made.curve_publickey, made.curve_secretkey = keys
        # No send waits, and heartbeats are read however much is queued.
        made.hwm, made.ipv6 = 0, ":" in host
        # The limit holds during the handshake too, so a stranger cannot make this process allocate much.
        made.maxmsgsize = _MOST_FRAME_BYTES
        return made


def _key_pairs() -> list[KeyPair]:
    secret = (environment.read(_KEY_VARIABLE, str) or "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise ConfigError(
            f"nodes run what they send each other, so nnodes needs a secret. Set {_KEY_VARIABLE} to the "
            f"same {_SHORTEST_SECRET} or more characters on every node, as from `openssl rand -hex 32`"
        )
    # Slow, to hinder guessing the secret from a recorded handshake.
    stretched = hashlib.scrypt(
        secret.encode(errors="surrogateescape"), salt=b"compiled-llm", n=2**14, r=8, p=1
    )
    return [KeyPair(zmq.curve_public(key), key) for key in map(z85.encode, (stretched[:32], stretched[32:]))]


def _endpoint(host: str, port: int | str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def master_host(parallel: ParallelConfig) -> str:
    try:
        host = str(socket.getaddrinfo(parallel.master_addr, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"master_addr {parallel.master_addr!r} cannot be resolved: {error}") from None
    address = ipaddress.ip_address(host)
    if address.is_unspecified:  # The ranks of the other nodes would be told to look for the first one there.
        raise ConfigError(
            f"master_addr is {host}, but must be an address at which the others reach the first node"
        )
    if address.is_loopback:
        logger.warning(
            "master_addr %s is a loopback address here, so all nodes must be on this machine.",
            parallel.master_addr,
        )
    return host


def shared_facts(parallel: ParallelConfig, device: str) -> dict[str, Any]:
    """What all nodes of a replica must agree on. The other options are taken from the first."""
    sizes = ("nnodes", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    return {
        **{name: version(name) for name in ("compiled-llm", "torch")},
        **{name: getattr(parallel, name) for name in sizes},
        "data_parallel_rank": parallel.replicas.start,
        "device": device,
    }


def as_json(value: Any) -> bytes:
    return json.dumps(value).encode()


def in_pieces(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield PIECE if end < len(data) else LAST_PIECE, memoryview(data)[start:end]


class Pieces:
    def __init__(self) -> None:
        self._by_sender: dict[int, list[bytes]] = defaultdict(list)

    def add(self, sender: int, message: Sequence[bytes]) -> bytes | None:
        """Returns the whole with its last piece."""
        kind, piece = message
        self._by_sender[sender].append(piece)
        return b"".join(self._by_sender.pop(sender)) if kind == LAST_PIECE else None
