"""Records that a producer keeps in memory, and that consumers fetch from it over ZeroMQ."""

import hmac
import logging
import threading
import time
from collections.abc import Mapping, Sequence

import zmq

from compilation.errors import ConfigError
from model_executor.config import KVTransferConfig
from model_executor.transfer.connector import KVConnector, Record, extra_config
from model_executor.transfer.memory import MemoryConnector
from model_executor.transfer.tier import CHECKSUM_BYTES, Warnings

logger = logging.getLogger(__name__)

_CONTAINS, _LOAD = b"?", b"<"
_KEY_BYTES, _MOST_KEYS = 32, 1 << 16
_SHORTEST_SECRET = 16
_CONNECT_MS, _ANSWER_MS = 500, 2000
# For so long, a producer that has not answered is not asked again.
_SHUNNED_SECONDS = 10


class ZmqConnector(KVConnector):
    """Keys travel only as hashes under a shared secret, so nobody else can name a record, or list any.

    Answers are signed with it, so another program at a producer's port cannot pass off records of its own.
    """

    def __init__(self, config: KVTransferConfig, rank: int) -> None:
        extra = extra_config(config, secret=str, producers=list)
        if len(extra.get("secret", "")) < _SHORTEST_SECRET:
            raise ConfigError(
                f"ZmqConnector needs a secret of at least {_SHORTEST_SECRET} characters in "
                "kv_connector_extra_config, the same for all engines, since blocks reveal prompts"
            )
        own = f"{config.kv_ip}:{config.kv_port}"
        # With no port, it is told of its producers later.
        usual = [own] if config.kv_port and not config.produces else []
        producers = [_for_rank(each, rank) for each in extra.get("producers", usual)]
        self._secret, self._context = extra["secret"].encode(), zmq.Context()
        self._context.linger = 0
        # Another key, or a signature could be had for the hash of any record's key.
        self._signing_key = hmac.digest(self._secret, b"answers", "sha256")
        self._kept = MemoryConnector(int(config.kv_buffer_size))
        self._lock = threading.Lock()
        self._producers: dict[str, _Producer] = {}
        self.rank = rank
        self.address: str | None = None
        try:
            self.connect(producers)
            if config.produces:
                self._listen(_for_rank(own, rank if config.kv_port else 0))
        except zmq.ZMQError as error:
            self._context.destroy()
            raise ConfigError(f"ZmqConnector cannot use {', '.join([own, *producers])}: {error}") from None

    def connect(self, addresses: Sequence[str]) -> None:
        """From now on, records are fetched from these."""
        with self._lock:
            for address in self._producers.keys() - set(addresses):
                self._producers.pop(address).close()
            for address in set(addresses) - self._producers.keys():
                self._producers[address] = _Producer(self._context, address, self._signing_key)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [found is not None for found in self._find(_CONTAINS, keys)]

    def load(self, keys: Sequence[bytes], size: int) -> list[Record | None]:
        return self._find(_LOAD, keys)

    def store(self, records: Mapping[bytes, Record]) -> None:
        self._kept.store(dict(zip(self._hidden(list(records)), records.values(), strict=True)))

    def remove(self, keys: Sequence[bytes]) -> None:
        self._kept.remove(self._hidden(keys))

    def close(self) -> None:
        self.connect([])
        self._context.term()  # which waits for the server to close its socket
        self._kept.close()

    def _hidden(self, keys: Sequence[bytes]) -> list[bytes]:
        return [hmac.digest(self._secret, key, "sha256") for key in keys]

    def _find(self, verb: bytes, keys: Sequence[bytes]) -> list[Record | None]:
        hidden = self._hidden(keys)
        found = self._kept.load(hidden)
        with self._lock:
            for producer in self._producers.values():
                missing = [index for index, record in enumerate(found) if record is None][:_MOST_KEYS]
                answers = producer.ask(verb, [hidden[index] for index in missing]) if missing else []
                for index, answer in zip(missing, answers, strict=False):
                    found[index] = answer or None
        return found

    def _listen(self, address: str) -> None:
        socket = self._context.socket(zmq.REP)
        socket.maxmsgsize = 1 + _KEY_BYTES * _MOST_KEYS
        socket.ipv6 = "[" in address
        socket.bind(f"tcp://{address}")
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
        threading.Thread(target=self._serve, args=(socket,), name="kv-producer", daemon=True).start()

    def _serve(self, socket: zmq.Socket[bytes]) -> None:
        """An answer has a frame for each key, which is empty for a miss, and then its signature."""
        with socket:
            try:
                while True:
                    request = socket.recv_multipart()[0]
                    keys = [request[at : at + _KEY_BYTES] for at in range(1, len(request), _KEY_BYTES)]
                    records = [record or b"" for record in self._kept.load(keys)]
                    frames = records if request.startswith(_LOAD) else [record[:1] for record in records]
                    socket.send_multipart([*frames, _sign(self._signing_key, request, frames)], copy=False)
            except zmq.ContextTerminated:
                pass


class _Producer:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str, signing_key: bytes) -> None:
        self._signing_key, self._warnings = signing_key, Warnings()
        self._address, self._shunned_until, self._is_missed = address, 0.0, False
        self._socket = socket = context.socket(zmq.REQ)
        # A request is sent only over a live connection, and a late answer is dropped.
        socket.immediate = socket.req_relaxed = socket.req_correlate = True
        socket.sndtimeo, socket.rcvtimeo, socket.ipv6 = _CONNECT_MS, _ANSWER_MS, "[" in address
        socket.connect(f"tcp://{address}")

    def ask(self, verb: bytes, keys: list[bytes]) -> list[memoryview]:
        """Empty if it does not answer."""
        if time.monotonic() < self._shunned_until:
            return []
        is_sent, request = False, b"".join([verb, *keys])
        try:
            self._socket.send(request, zmq.DONTWAIT if self._is_missed else 0)
            is_sent = True
            frames = self._socket.recv_multipart(copy=False)
        except zmq.Again:
            if not self._is_missed:
                logger.warning(
                    "The KV producer at %s does not answer. Prompts are computed here.", self._address
                )
            self._is_missed, self._shunned_until = True, time.monotonic() + _SHUNNED_SECONDS * is_sent
            return []
        self._is_missed = False
        *answers, signature = (frame.buffer for frame in frames)
        if not hmac.compare_digest(signature, _sign(self._signing_key, request, answers)):
            message = "The KV producer at %s has another secret. Prompts are computed here."
            self._warnings.give(message, self._address)
            return []
        return answers

    def close(self) -> None:
        self._socket.close()


def _sign(key: bytes, request: bytes, answers: Sequence[Record]) -> bytes:
    """A record's checksum stands for the rest of it."""
    return hmac.digest(key, b"".join([request, *(each[-CHECKSUM_BYTES:] for each in answers)]), "sha256")


def _for_rank(address: object, rank: int) -> str:
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and int(port) + rank < 2**16):
        raise ConfigError(f"ZmqConnector takes addresses as HOST:PORT; got {address!r}")
    return f"{host}:{int(port) + rank}"
