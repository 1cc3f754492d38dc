"""A block manager that notices what enters and leaves its prefix cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kv.block_manager import BlockManager
from kv.block_pool import BlockPool
from kv.events import NO_ADAPTER, AdapterLabel, Journal, block_hash
from kv.prefix_cache import BlockKey, PrefixCache
from kv.specs import PoolSize, Reach


class Shelf(NamedTuple):
    """Where the blocks of one group of layers are cached. The snapshots are on the last, with no reach."""

    number: int
    pool_number: int
    pool: BlockPool
    reach: Reach | None

    def entry(self, key: BlockKey) -> Any:
        return key if self.reach is None else (self.number, key)

    def find(self, key: BlockKey) -> int | None:
        return self.pool.prefix_cache.find(self.entry(key))


class _WatchedCache(PrefixCache):
    def __init__(self, changed: Callable[[Any, int, bool], None]) -> None:
        super().__init__()
        self._changed = changed

    def add(self, key: Any, block_id: int) -> None:
        if key not in self._block_of:
            super().add(key, block_id)
            self._changed(key, block_id, True)

    def remove(self, block_id: int) -> None:
        self._changed(self._key_of[block_id], block_id, False)
        super().remove(block_id)


class WatchedBlockManager(BlockManager):
    """Keeps a journal if it is given `adapter_of`, which takes a sequence's id."""

    def __init__(self, sizes: Sequence[PoolSize], adapter_of: Callable[[int], AdapterLabel] | None) -> None:
        super().__init__(sizes)
        homes: list[tuple[BlockPool, Reach | None]] = [(group.pool, group.reach) for group in self._groups]
        homes += [(self._slots, None)] if self._slots else []
        self._shelves = [
            Shelf(number, self.pools.index(pool), pool, reach) for number, (pool, reach) in enumerate(homes)
        ]
        for pool in self.pools:
            pool.prefix_cache = _WatchedCache(functools.partial(self._note_change, pool is self._slots))
        self.journal = adapter_of and Journal(self.block_size, [shelf.reach for shelf in self._shelves])
        self._adapter_of = adapter_of or (lambda _: NO_ADAPTER)
        # That of the blocks that are being added.
        self._adapter = NO_ADAPTER

    def confirm(self, sequence_id: int, token_ids: Sequence[int], num_written: int) -> None:
        holding = self._holdings[sequence_id]
        if holding.recurrence or num_written // self.block_size > holding.num_hashed:
            self._adapter = self._adapter_of(sequence_id)
        super().confirm(sequence_id, token_ids, num_written)

    def _note_change(self, is_snapshot: bool, entry: Any, block_id: int, is_added: bool) -> None:
        number, key = (-1, entry) if is_snapshot else entry
        (self._added if is_added else self._removed)(self._shelves[number], key, block_id)

    def _added(self, shelf: Shelf, key: BlockKey, block_id: int) -> None:
        if self.journal:
            self.journal.stored(shelf.number, key, self._adapter)

    def _removed(self, shelf: Shelf, key: BlockKey, block_id: int) -> None:
        if self.journal:
            self.journal.removed(shelf.number, block_hash(key))
