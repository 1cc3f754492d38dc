"""The block table of each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

from kv.block_pool import BlockPool
from kv.prefix_cache import BlockKey


@dataclass(slots=True)
class _Table:
    block_ids: list[int]
    # How many leading blocks are hashed, and the digest that the next one chains to (None: never hash).
    num_hashed: int
    parent: bytes | None


class BlockManager:
    """Only full, written blocks are shared and only the others are written to, so none is ever copied."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self._tables: dict[int, _Table] = {}

    def admit(
        self, sequence_id: int, token_ids: Sequence[int], max_cached: int, salt: bytes | None
    ) -> int | None:
        """Gives a sequence blocks for all of `token_ids`, and returns how many of them are already cached.

        At most `max_cached` tokens come from the cache. Sequences share blocks only if their salts are equal
        and not None. If the blocks do not fit, nothing changes and the result is None.
        """
        table = self._find_prefix(token_ids, max_cached, salt)
        num_missing = self._blocks_for(len(token_ids)) - table.num_hashed
        num_revived = sum(self.pool.ref_count(block_id) == 0 for block_id in table.block_ids)
        if num_missing + num_revived > self.pool.num_free:
            return None
        for block_id in table.block_ids:
            self.pool.share(block_id)
        table.block_ids += [self.pool.allocate() for _ in range(num_missing)]
        self._tables[sequence_id] = table
        return table.num_hashed * self.block_size

    def grow(self, sequence_id: int, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all. If they do not fit, nothing changes and the result is False."""
        block_ids = self._tables[sequence_id].block_ids
        num_missing = self._blocks_for(num_tokens) - len(block_ids)
        if num_missing > self.pool.num_free:
            return False
        for _ in range(num_missing):
            block_ids.append(self.pool.allocate())
        return True

    def shrink(self, sequence_id: int, num_tokens: int) -> None:
        """Gives back the blocks beyond the first `num_tokens`, which include all that are confirmed."""
        block_ids = self._tables[sequence_id].block_ids
        while len(block_ids) > self._blocks_for(num_tokens):
            self.pool.release(block_ids.pop())

    def block_ids(self, sequence_id: int, num_tokens: int) -> list[int]:
        """A copy of the part of the table that holds the first `num_tokens`."""
        return self._tables[sequence_id].block_ids[: self._blocks_for(num_tokens)]

    def confirm(self, sequence_id: int, token_ids: Sequence[int], num_written: int) -> None:
        """Offers the prefix cache the full blocks of the first `num_written` tokens, which are final."""
        table = self._tables[sequence_id]
        while table.parent is not None and table.num_hashed < num_written // self.block_size:
            key = self._key(table.parent, token_ids, table.num_hashed)
            self.pool.prefix_cache.add(key, table.block_ids[table.num_hashed])
            table.parent = key.digest()
            table.num_hashed += 1

    def free(self, sequence_id: int) -> None:
        # The tail goes first and so is evicted first: a block is of no use without those before it.
        for block_id in reversed(self._tables.pop(sequence_id).block_ids):
            self.pool.release(block_id)

    def _find_prefix(self, token_ids: Sequence[int], max_cached: int, salt: bytes | None) -> _Table:
        table = _Table([], 0, salt)
        while table.parent is not None and table.num_hashed < max_cached // self.block_size:
            key = self._key(table.parent, token_ids, table.num_hashed)
            block_id = self.pool.prefix_cache.find(key)
            if block_id is None:
                break
            table.block_ids.append(block_id)
            table.parent = key.digest()
            table.num_hashed += 1
        return table

    def _key(self, parent: bytes, token_ids: Sequence[int], index: int) -> BlockKey:
        return BlockKey.of(parent, token_ids[index * self.block_size : (index + 1) * self.block_size])

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
