"""What each sequence holds of the pools: a block table for each group of layers, and slots of state."""

import bisect
import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kv.block_pool import BlockPool
from kv.block_table import BlockTable, Group
from kv.prefix_cache import BlockKey, BlockKeys, Content
from kv.recurrence import Recurrence
from kv.slot_pool import SlotPool
from kv.specs import PoolSize, StateSlots

# A model without attention has no blocks. It takes snapshots so far apart, and remembers so many keys to see
# where a prompt parts from an earlier one.
_SNAPSHOT_UNIT, _REMEMBERED_KEYS = 16, 1 << 16
# A wait must also spare a sequence this share of its work, so that none waits more than a few dozen times.
_SHARE_WORTH_WAITING = 1 / 16
_NONE_ASKED: tuple[Sequence[int] | None, BlockKeys] = None, BlockKeys(b"", 1)


class ComingPrefix(NamedTuple):
    """Tokens that a running sequence has yet to compute, from the start of its prompt, or a tier to load."""

    sequence_id: int
    length: int


@dataclass(slots=True)
class _Holding:
    tables: list[BlockTable]
    recurrence: Recurrence | None
    # None shares nothing.
    keys: BlockKeys | None
    num_hashed: int
    # Both follow from the tables, and are kept since every step asks.
    capacity: float = 0
    block_ids: tuple[Sequence[int], ...] = field(default_factory=tuple)

    def note_change(self, block_size: int) -> None:
        self.block_ids = tuple([table.block_ids for table in self.tables])
        self.capacity = min(map(len, self.block_ids), default=math.inf) * block_size


class BlockManager:
    """Only full, written blocks are shared and only the others are written to, so none is ever copied."""

    def __init__(self, sizes: Sequence[PoolSize]) -> None:
        self.pools = [(BlockPool if size.block_size else SlotPool)(size) for size in sizes]
        paged = [(pool, reach) for pool in self.pools if pool.size.block_size for reach in pool.size.reaches]
        self.block_size = next((size.block_size for size in sizes if size.block_size), _SNAPSHOT_UNIT)
        self._groups = [Group(number, *each, self.block_size) for number, each in enumerate(paged)]
        self._slots = next((pool for pool in self.pools if isinstance(pool, SlotPool)), None)
        self._has_windows = any(group.reach.span for group in self._groups)
        self.has_slots = self._slots is not None
        self._holdings: dict[int, _Holding] = {}
        # Who is computing the blocks of prompts that are not in the cache yet.
        self._coming: dict[BlockKey, int] = {}
        self._last_asked = _NONE_ASKED
        self._remembered: OrderedDict[BlockKey, None] = OrderedDict()

    @property
    def usage(self) -> float:
        """The share that is in use, of the fullest pool."""
        return max((pool.num_in_use / pool.size.num_blocks for pool in self.pools), default=0)

    def admit(
        self,
        sequence_id: int,
        token_ids: Sequence[int],
        max_cached: int,
        salt: bytes | None,
        worth_waiting: int | None = None,
        contents: Sequence[Content] = (),
    ) -> int | ComingPrefix | None:
        """Gives a sequence room for `token_ids`, and returns how many of them are already cached.

        At most `max_cached` tokens come from the cache. Sequences share blocks only if their salts are equal
        and not None. The sequence is not admitted if it does not fit, which gives None, or if it would be
        spared `worth_waiting` more tokens once another has computed them.
        """
        size = self.block_size
        # The next in line may ask at every step, and hashing a long prompt takes milliseconds.
        if self._last_asked[0] is not token_ids:
            self._last_asked = token_ids, BlockKeys(salt or b"", size, contents)
        keys, most = self._last_asked[1], 0 if salt is None else max_cached // size
        keys.cover(token_ids, most)
        matched = self._cached_blocks(keys, most)
        num_cached = self._resumable_blocks(keys, matched)
        if worth_waiting and self._coming:
            spared = max(worth_waiting / size, (most - num_cached) * _SHARE_WORTH_WAITING)
            if coming := self._coming_prefix(keys, num_cached + math.ceil(spared)):
                return coming
        if self._slots and self._slots.num_free <= self._slots.room_for_snapshots * (salt is not None):
            return None
        tables = [BlockTable.from_cache(group, keys[:num_cached]) for group in self._groups]
        if (lengths := self._lengths_that_fit(tables, len(token_ids))) is None:
            self.abandon(sequence_id)
            return None
        if coming := self._fetch(sequence_id, keys, num_cached, most):
            return coming
        for table in tables:
            for block_id in table.held:
                table.group.pool.share(block_id)
        for table, length in zip(tables, lengths, strict=True):
            table.extend(length)

        self._last_asked = _NONE_ASKED
        recurrence = Recurrence(self._slots, size, takes_snapshots=salt is not None) if self._slots else None
        if recurrence:
            recurrence.start(keys[:num_cached])
            self._remember([] if self._groups else keys[:num_cached])
            # For the same prompt or a longer one, and for one that parts from it where it did from another.
            recurrence.wanted = {(len(token_ids) - 1) // size * size, matched * size}
        holding = self._holdings[sequence_id] = _Holding(
            tables, recurrence, None if salt is None else keys, num_cached
        )
        holding.note_change(size)
        keys.cover(token_ids, 0 if salt is None else len(token_ids) // size)
        self._coming.update(dict.fromkeys(keys[num_cached:], sequence_id))
        return num_cached * size

    def grow(self, sequence_id: int, num_tokens: int, tentative: bool = False) -> bool:
        """Makes room for `num_tokens` in all. If they do not fit, nothing changes and the result is False.

        `tentative` is as for `slots`.
        """
        holding = self._holdings[sequence_id]
        if tentative and holding.recurrence and not holding.recurrence.has_another_slot:
            return False
        if num_tokens > holding.capacity:
            num_blocks = -(-num_tokens // self.block_size)
            if not self._fits(holding.tables, num_blocks):
                return False
            for table in holding.tables:
                table.extend(num_blocks)
            holding.note_change(self.block_size)
        return True

    def grow_towards(self, sequence_id: int, num_tokens: int) -> int:
        """Makes room for as many of `num_tokens` as fit, and returns how many that is."""
        if not self.grow(sequence_id, num_tokens):
            tables, size = self._holdings[sequence_id].tables, self.block_size
            counts = range(1, num_tokens // size + 1)
            num_tokens = size * bisect.bisect_left(counts, True, key=lambda n: not self._fits(tables, n))
            self.grow(sequence_id, num_tokens)
        return num_tokens

    def will_release(self, sequence_id: int, num_written: int) -> bool:
        """Whether a window gives back a block once so many tokens are confirmed."""
        tables = self._holdings[sequence_id].tables
        return any(table.group.first_block(num_written) > table.num_released for table in tables)

    def shrink(self, sequence_id: int, num_tokens: int) -> None:
        """Takes back all but the first `num_tokens`, which include all that are confirmed."""
        holding = self._holdings[sequence_id]
        for table in holding.tables:
            table.cut(-(-num_tokens // self.block_size))
        holding.note_change(self.block_size)
        if holding.recurrence:
            holding.recurrence.cut(num_tokens)

    def settle(self, sequence_id: int, num_tokens: int) -> None:
        """The one step after those that are confirmed ends at `num_tokens`, and will not be taken back."""
        if recurrence := self._holdings[sequence_id].recurrence:
            recurrence.settle(num_tokens)

    def block_tables(self, sequence_id: int) -> Sequence[Sequence[int]]:
        """The same object for as long as no table changes."""
        return self._holdings[sequence_id].block_ids

    def slots(self, sequence_id: int, start: int, end: int, tentative: bool = False) -> StateSlots | None:
        """For a step that computes these tokens. `shrink` can take back only one that is `tentative`."""
        recurrence = self._holdings[sequence_id].recurrence
        return recurrence.advance(start, end, tentative) if recurrence else None

    def confirm(self, sequence_id: int, token_ids: Sequence[int], num_written: int) -> None:
        """The first `num_written` tokens are final. The prefix cache is offered them, and windows move on."""
        holding, num_blocks = self._holdings[sequence_id], num_written // self.block_size
        keys = holding.keys
        if keys is not None and num_blocks > holding.num_hashed:
            keys.cover(token_ids, num_blocks)
            new, holding.num_hashed = range(holding.num_hashed, num_blocks), num_blocks
            for table in holding.tables:
                table.offer(keys, new)
            self._no_longer_coming(sequence_id, keys[new.start : new.stop])
            if not self._groups:
                self._remember(keys[new.start : new.stop])
        if self._has_windows:
            for table in holding.tables:
                table.release_behind(num_written)
        if holding.recurrence:
            holding.recurrence.confirm(keys or (), num_written)

    def withdraw(self, sequence_id: int) -> None:
        """Takes all that was computed from the sequence's tokens out of the prefix cache."""
        for key in self._holdings[sequence_id].keys or ():
            for group in self._groups:
                group.pool.forget((group.number, key))
            if self._slots:
                self._slots.forget(key)

    def free(self, sequence_id: int) -> None:
        holding = self._holdings.pop(sequence_id)
        self._no_longer_coming(sequence_id, (holding.keys or [])[holding.num_hashed :])
        for table in holding.tables:
            table.cut(0)
        if holding.recurrence:
            holding.recurrence.free()

    def abandon(self, sequence_id: int) -> None:
        """A sequence that was not admitted is not about to be."""

    def _fetch(self, sequence_id: int, keys: BlockKeys, cached: int, most: int) -> ComingPrefix | None:
        """For a sequence that has room: what it should wait for, of the blocks from `cached` to `most`."""
        return None

    def _cached_blocks(self, keys: BlockKeys, most: int) -> int:
        """The most blocks of which attention has all that the next token sees."""
        if not self._groups:
            return next((index for index in range(most) if keys[index] not in self._remembered), most)
        for group in self._groups:
            if not group.reach.span:
                most = next((index for index in range(most) if group.find(keys[index]) is None), most)
        return self._within_windows(keys, most)

    def _within_windows(self, keys: BlockKeys, most: int) -> int:
        before = None
        while most != before:
            before = most
            for group in self._groups:
                seen = range(group.first_block(most * self.block_size), most if group.reach.span else 0)
                most = next((index for index in reversed(seen) if group.find(keys[index]) is None), most)
        return most

    def _resumable_blocks(self, keys: BlockKeys, most: int) -> int:
        """Cuts a hit back to its deepest snapshot."""
        while most and self._slots and self._slots.prefix_cache.find(keys[most - 1]) is None:
            most = self._within_windows(keys, most - 1)
        return most

    def _coming_prefix(self, keys: BlockKeys, fewest: int) -> ComingPrefix | None:
        for count in range(len(keys), fewest - 1, -1):
            if (leader := self._coming.get(keys[count - 1])) is not None:
                if leader in self._holdings and (recurrence := self._holdings[leader].recurrence):
                    recurrence.wanted.add(count * self.block_size)
                return ComingPrefix(leader, count * self.block_size)
        return None

    def _lengths_that_fit(self, tables: Sequence[BlockTable], num_tokens: int) -> list[int] | None:
        """All of a prompt's blocks, but of a window only as many as its next token needs."""
        lengths, wanted = [], Counter[BlockPool]()
        for table in tables:
            pool = table.group.pool
            in_reach = pool.size.blocks_in_reach(table.group.reach, num_tokens)
            lengths.append(min(table.num_released + in_reach, pool.size.blocks_for(num_tokens)))
            revived = sum(pool.ref_count(block_id) == 0 for block_id in table.held)
            wanted[pool] += revived + lengths[-1] - len(table.block_ids)
        return None if any(count > pool.num_free for pool, count in wanted.items()) else lengths

    def _fits(self, tables: Sequence[BlockTable], num_blocks: int) -> bool:
        left = {pool: pool.num_free for pool in self.pools}
        for table in tables:
            left[table.group.pool] -= max(num_blocks - len(table.block_ids), 0)
        return min(left.values()) >= 0

    def _no_longer_coming(self, sequence_id: int, keys: Sequence[BlockKey]) -> None:
        for key in keys:
            if self._coming.get(key) == sequence_id:
                del self._coming[key]

    def _remember(self, keys: Sequence[BlockKey]) -> None:
        for key in keys:
            self._remembered[key] = None
            self._remembered.move_to_end(key)
        while len(self._remembered) > _REMEMBERED_KEYS:
            self._remembered.popitem(last=False)
