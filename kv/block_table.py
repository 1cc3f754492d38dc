"""One sequence's blocks for one group of layers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kv.block_pool import BlockPool
from kv.prefix_cache import BlockKey
from kv.specs import Reach


class Group(NamedTuple):
    """What the tables of all sequences for these layers have in common."""

    number: int
    pool: BlockPool
    reach: Reach
    block_size: int

    def first_block(self, position: int) -> int:
        """The first that the token at this position sees."""
        return self.reach.first_visible(position) // self.block_size

    def find(self, key: BlockKey) -> int | None:
        return self.pool.prefix_cache.find((self.number, key))


@dataclass(slots=True)
class BlockTable:
    group: Group
    # Steps refer to it, so it is replaced and never changed.
    block_ids: "array[int]" = field(default_factory=lambda: array("i"))
    # So many lie behind the window. Their ids are stale, or -1 if a prefix hit has passed over them.
    num_released: int = 0

    @classmethod
    def from_cache(cls, group: Group, keys: Sequence[BlockKey]) -> "BlockTable":
        """What the token after these blocks sees of them. It holds no reference to them yet."""
        first = group.first_block(len(keys) * group.block_size)
        found = (group.pool.prefix_cache.find((group.number, key)) for key in keys[first:])
        return cls(group, array("i", [-1] * first + [each for each in found if each is not None]), first)

    @property
    def held(self) -> Sequence[int]:
        return self.block_ids[self.num_released :]

    def extend(self, num_blocks: int) -> None:
        if (missing := num_blocks - len(self.block_ids)) > 0:
            self.block_ids = self.block_ids + array("i", [self.group.pool.allocate() for _ in range(missing)])

    def cut(self, num_blocks: int) -> None:
        """The tail goes first and so is evicted first: a block is of no use without those before it."""
        if dropped := self.block_ids[max(num_blocks, self.num_released) :]:
            self.block_ids = self.block_ids[:num_blocks]
            for block_id in reversed(dropped):
                self.group.pool.release(block_id)

    def offer(self, keys: Sequence[BlockKey], blocks: range) -> None:
        for index in blocks:
            self.group.pool.prefix_cache.add((self.group.number, keys[index]), self.block_ids[index])

    def release_behind(self, position: int) -> None:
        """Those that are in the prefix cache stay there until they are evicted."""
        for index in range(self.num_released, self.group.first_block(position)):
            self.group.pool.release(self.block_ids[index])
            self.num_released = index + 1
