"""Records in this process's memory."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from model_executor.transfer.connector import KVConnector, Record


class MemoryConnector(KVConnector):
    def __init__(self, limit: int, notes_changes: bool = False) -> None:
        self.limit, self._notes_changes, self._used = limit, notes_changes, 0
        self._lock = threading.Lock()
        self._records: OrderedDict[bytes, Record] = OrderedDict()  # least recently used first
        self._changes: list[tuple[bytes, bool]] = []

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [record is not None for record in self.load(keys)]

    def load(self, keys: Sequence[bytes], size: int = 0) -> list[Record | None]:
        with self._lock:
            for key in filter(self._records.__contains__, keys):
                self._records.move_to_end(key)
            return [self._records.get(key) for key in keys]

    def store(self, records: Mapping[bytes, Record]) -> None:
        with self._lock:
            for key, record in records.items():
                if len(record) > self.limit:
                    raise ValueError(f"a block takes {len(record):,} bytes, and the limit is {self.limit:,}")
                if key not in self._records:
                    while self._used + len(record) > self.limit:
                        self._drop(next(iter(self._records)))
                    self._records[key] = record
                    self._used += len(record)
                    self._note(key, True)

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in filter(self._records.__contains__, keys):
                self._drop(key)

    def close(self) -> None:
        """Empties it. It can be used again."""
        with self._lock:
            self._records.clear()
            self._changes.clear()
            self._used = 0

    def take_changes(self) -> list[tuple[bytes, bool]]:
        """The keys that have come (True) and gone since the last call."""
        with self._lock:
            changes, self._changes = self._changes, []
            return changes

    def _drop(self, key: bytes) -> None:
        self._used -= len(self._records.pop(key))
        self._note(key, False)

    def _note(self, key: bytes, is_added: bool) -> None:
        if self._notes_changes:
            self._changes.append((key, is_added))
