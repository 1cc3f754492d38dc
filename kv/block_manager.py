"""The block tables of each sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kv.block_pool import BlockPool
from kv.prefix_cache import BlockKey
from kv.specs import PoolSize


@dataclass(slots=True)
class _Table:
    pool: BlockPool
    block_ids: list[int]
    # How many leading blocks are hashed, and the digest that the next one chains to (None: never hash).
    num_hashed: int
    parent: bytes | None

    def missing(self, num_tokens: int) -> int:
        return self.pool.size.blocks_for(num_tokens) - len(self.block_ids)

    def extend(self, num_tokens: int) -> None:
        for _ in range(self.missing(num_tokens)):
            self.block_ids.append(self.pool.allocate())

    def next_key(self, token_ids: Sequence[int], num_tokens: int) -> BlockKey | None:
        """Of the first block that is not hashed, if it lies within `num_tokens`."""
        size = self.pool.size.block_size
        if self.parent is None or size is None or self.num_hashed >= num_tokens // size:
            return None
        return BlockKey.of(self.parent, token_ids[self.num_hashed * size : (self.num_hashed + 1) * size])


class BlockManager:
    """A sequence has a table in each pool.

    Only full, written blocks are shared and only the others are written to, so none is ever copied.
    """

    def __init__(self, sizes: Sequence[PoolSize]) -> None:
        self.pools = [BlockPool(size) for size in sizes]
        # A shared prefix ends where a block ends in every table. A block for a whole sequence never does.
        self._prefix_unit = math.lcm(*(size.block_size or 0 for size in sizes)) if sizes else 0
        self._tables: dict[int, list[_Table]] = {}

    @property
    def usage(self) -> float:
        """The share that is in use, of the fullest pool."""
        return max((1 - pool.num_free / pool.size.num_blocks for pool in self.pools), default=0)

    def admit(
        self, sequence_id: int, token_ids: Sequence[int], max_cached: int, salt: bytes | None
    ) -> int | None:
        """Gives a sequence blocks for all of `token_ids`, and returns how many of them are already cached.

        At most `max_cached` tokens come from the cache. Sequences share blocks only if their salts are equal
        and not None. If the blocks do not fit, nothing changes and the result is None.
        """
        tables, num_cached = self._find_prefix(token_ids, max_cached, salt)
        for table in tables:
            num_revived = sum(table.pool.ref_count(block_id) == 0 for block_id in table.block_ids)
            if table.missing(len(token_ids)) + num_revived > table.pool.num_free:
                return None
        for table in tables:
            for block_id in table.block_ids:
                table.pool.share(block_id)
            table.extend(len(token_ids))
        self._tables[sequence_id] = tables
        return num_cached

    def grow(self, sequence_id: int, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all. If they do not fit, nothing changes and the result is False."""
        short = [table for table in self._tables[sequence_id] if table.missing(num_tokens) > 0]
        for table in short:
            if table.missing(num_tokens) > table.pool.num_free:
                return False
        for table in short:
            table.extend(num_tokens)
        return True

    def shrink(self, sequence_id: int, num_tokens: int) -> None:
        """Gives back the blocks beyond the first `num_tokens`, which include all that are confirmed."""
        for table in self._tables[sequence_id]:
            while table.missing(num_tokens) < 0:
                table.pool.release(table.block_ids.pop())

    def block_tables(self, sequence_id: int, num_tokens: int) -> list[list[int]]:
        """A copy of the part of each table that holds the first `num_tokens`."""
        return [each.block_ids[: each.pool.size.blocks_for(num_tokens)] for each in self._tables[sequence_id]]

    def confirm(self, sequence_id: int, token_ids: Sequence[int], num_written: int) -> None:
        """Offers the prefix cache the full blocks of the first `num_written` tokens, which are final."""
        for table in self._tables[sequence_id]:
            while key := table.next_key(token_ids, num_written):
                table.pool.prefix_cache.add(key, table.block_ids[table.num_hashed])
                table.parent, table.num_hashed = key.digest(), table.num_hashed + 1

    def withdraw(self, sequence_id: int) -> None:
        """Takes the sequence's blocks out of the prefix cache."""
        for table in self._tables[sequence_id]:
            for block_id in table.block_ids:
                if block_id in table.pool.prefix_cache:
                    table.pool.prefix_cache.remove(block_id)

    def free(self, sequence_id: int) -> None:
        for table in self._tables.pop(sequence_id):
            # The tail goes first and so is evicted first: a block is of no use without those before it.
            for block_id in reversed(table.block_ids):
                table.pool.release(block_id)

    def _find_prefix(
        self, token_ids: Sequence[int], most: int, salt: bytes | None
    ) -> tuple[list[_Table], int]:
        """The longest prefix that every pool has, and its length."""
        unit = self._prefix_unit
        tables = [_Table(pool, [], 0, salt if unit else None) for pool in self.pools]
        for table in tables:
            while (key := table.next_key(token_ids, most)) and (
                block_id := table.pool.prefix_cache.find(key)
            ) is not None:
                table.block_ids.append(block_id)
                table.parent, table.num_hashed = key.digest(), table.num_hashed + 1
        found = [table.num_hashed * (table.pool.size.block_size or 0) for table in tables]
        common = min(found) // unit * unit if unit else 0
        return (tables, common) if set(found) <= {common} else self._find_prefix(token_ids, common, salt)
