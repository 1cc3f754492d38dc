"""A connector whose failures are misses."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import xxhash

from model_executor.transfer.connector import KVConnector, Record

logger = logging.getLogger(__name__)

T = TypeVar("T")
CHECKSUM_BYTES = 16
# A connector that is in one call for so long is taken to hang.
_STUCK_SECONDS = 5
_SECONDS_BETWEEN_WARNINGS = 300


def seal(key: bytes, record: bytearray) -> None:
    record[-CHECKSUM_BYTES:] = _checksum(key, record)


def _checksum(key: bytes, record: Record) -> bytes:
    """It covers the key, so that a sound record under another's name is refused too."""
    running = xxhash.xxh3_128(key)
    running.update(memoryview(record)[:-CHECKSUM_BYTES])
    return running.digest()


class Warnings:
    """Gives each message at most once in a while."""

    def __init__(self) -> None:
        self._given: dict[str, float] = {}

    def give(self, message: str, *arguments: object) -> None:
        if (now := time.monotonic()) > self._given.get(message, -math.inf) + _SECONDS_BETWEEN_WARNINGS:
            self._given[message] = now
            logger.warning(message, *arguments)


class Tier:
    def __init__(self, name: str, connector: KVConnector, stores: bool = True, loads: bool = True) -> None:
        self.name, self.connector, self.stores, self.loads = name, connector, stores, loads
        self._warnings = Warnings()
        # By thread, since when it has been in a call.
        self._calls: dict[threading.Thread, float] = {}

    def is_stuck(self, thread_name: str) -> bool:
        """Whether a thread whose name begins so has hung in the connector."""
        limit, calls = time.monotonic() - _STUCK_SECONDS, self._calls.copy()
        is_stuck = any(
            since < limit and thread.name.startswith(thread_name) for thread, since in calls.items()
        )
        if is_stuck:
            self._warnings.give("%s does not answer. The engine goes on without it.", self.name)
        return is_stuck

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        def ask() -> list[bool]:
            return [bool(found) for _, found in zip(keys, self.connector.contains(keys), strict=True)]

        return self._try("look for", ask, [False] * len(keys))

    def load(self, keys: Sequence[bytes], size: int) -> dict[bytes, Record]:
        """Only sound records. The others are removed, so that they are stored anew."""

        def ask() -> dict[bytes, Record]:
            found = zip(keys, self.connector.load(keys, size), strict=True)
            return {key: memoryview(record).cast("B") for key, record in found if record is not None}

        records = self._try("load", ask, dict[bytes, Record]())
        damaged = [
            key
            for key, record in records.items()
            if len(record) != size or record[-CHECKSUM_BYTES:] != _checksum(key, record)
        ]
        if damaged:
            self._warnings.give("%s has damaged blocks, which are computed again.", self.name)
            self.remove(damaged)
        return {key: record for key, record in records.items() if key not in damaged}

    def store(self, records: Mapping[bytes, Record]) -> None:
        self._try("store", lambda: self.connector.store(records), None)

    def remove(self, keys: Sequence[bytes]) -> None:
        self._try("remove", lambda: self.connector.remove(keys), None)

    def _try(self, verb: str, call: Callable[[], T], otherwise: T) -> T:
        self._calls[threading.current_thread()] = time.monotonic()
        try:
            return call()
        except Exception as error:
            message = f"%s cannot {verb} blocks, so they will be computed again: %s: %s"
            self._warnings.give(message, self.name, type(error).__name__, error)
            return otherwise
        finally:
            del self._calls[threading.current_thread()]
