"""Finds a full block by its tokens and all the tokens before them."""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import xxhash


class BlockKey(NamedTuple):
    """Keys are equal only if their tokens are, so a hit never rests on this block's hash alone."""

    # The digest of the block before, or the sequence's salt for its first block.
    parent: bytes
    tokens: bytes

    @classmethod
    def of(cls, parent: bytes, token_ids: Sequence[int]) -> "BlockKey":
        return cls(parent, array("I", token_ids).tobytes())

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.parent + self.tokens)


class BlockKeys(list[BlockKey]):
    """Those of one sequence's blocks, as far as they have been asked for."""

    def __init__(self, salt: bytes, block_size: int) -> None:
        self._salt, self._block_size = salt, block_size

    def cover(self, token_ids: Sequence[int], num_blocks: int) -> None:
        size = self._block_size
        for first in range(len(self) * size, num_blocks * size, size):
            self.append(
                BlockKey.of(self[-1].digest() if self else self._salt, token_ids[first : first + size])
            )


class PrefixCache:
    def __init__(self) -> None:
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    def __contains__(self, block_id: int) -> bool:
        return block_id in self._key_of

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def add(self, key: Hashable, block_id: int) -> None:
        """Of two blocks that were computed side by side with the same contents, the first is kept."""
        if key not in self._block_of:
            self._block_of[key] = block_id
            self._key_of[block_id] = key

    def remove(self, block_id: int) -> None:
        del self._block_of[self._key_of.pop(block_id)]
