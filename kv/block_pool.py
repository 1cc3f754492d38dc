"""Reference counts of the blocks, and the order in which free ones are handed out."""

from collections import OrderedDict
from collections.abc import Hashable

from kv.prefix_cache import PrefixCache
from kv.specs import PoolSize


class BlockPool:
    """Keeps nothing for a block that was never used, so its cost does not depend on its size."""

    def __init__(self, size: PoolSize) -> None:
        self.size = size
        self.prefix_cache = PrefixCache()
        self._ref_counts: dict[int, int] = {}
        # A free block is in one of three places. They are drawn on in this order, which keeps resident
        # memory low and cached prefixes for as long as there is room.
        self._recycled: list[int] = []
        self._first_untouched = 0
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_free(self) -> int:
        return self.size.num_blocks - len(self._ref_counts)

    @property
    def num_in_use(self) -> int:
        return len(self._ref_counts)

    def ref_count(self, block_id: int) -> int:
        return self._ref_counts.get(block_id, 0)

    def allocate(self) -> int:
        """A block to write to. The caller has checked `num_free`."""
        if self._recycled:
            block_id = self._recycled.pop()
        elif self._first_untouched < self.size.num_blocks:
            block_id = self._first_untouched
            self._first_untouched += 1
        else:
            block_id, _ = self._evictable.popitem(last=False)
            self.prefix_cache.remove(block_id)
        self._ref_counts[block_id] = 1
        return block_id

    def share(self, block_id: int) -> None:
        """Takes a reference to a block that was found in the prefix cache."""
        self._evictable.pop(block_id, None)
        self._ref_counts[block_id] = self.ref_count(block_id) + 1

    def release(self, block_id: int) -> None:
        remaining = self._ref_counts.pop(block_id) - 1
        if remaining:
            self._ref_counts[block_id] = remaining
        elif block_id in self.prefix_cache:
            self._evictable[block_id] = None
        else:
            self._recycled.append(block_id)

    def forget(self, key: Hashable) -> None:
        """Takes a block out of the prefix cache, if it is there."""
        if (block_id := self.prefix_cache.find(key)) is not None:
            self.prefix_cache.remove(block_id)
            if block_id in self._evictable:
                del self._evictable[block_id]
                self._recycled.append(block_id)
