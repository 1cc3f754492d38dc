"""Finds a full block by its tokens and all the tokens before them."""

import bisect
from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import xxhash

_DIGEST_BYTES = 16


class Content(NamedTuple):
    """Tokens whose ids do not say what they hold, as an image's do not."""

    start: int
    end: int
    digest: bytes


class BlockKey(NamedTuple):
    """Keys are equal only if their tokens are, so a hit never rests on this block's hash alone."""

    # The digest of the block before, or the sequence's salt for its first block.
    parent: bytes
    tokens: bytes
    # The digest of each `Content` that has tokens in the block, with where it starts.
    contents: bytes = b""

    @classmethod
    def of(cls, parent: bytes, token_ids: Sequence[int], contents: bytes = b"") -> "BlockKey":
        return cls(parent, array("I", token_ids).tobytes(), contents)

    @property
    def is_first(self) -> bool:
        """An engine's salts are longer than a digest."""
        return len(self.parent) != _DIGEST_BYTES

    @property
    def token_ids(self) -> Sequence[int]:
        return array("I", self.tokens)

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.parent + self.tokens + self.contents)


class BlockKeys(list[BlockKey]):
    """Those of one sequence's blocks, as far as they have been asked for. `contents` are in order."""

    def __init__(self, salt: bytes, block_size: int, contents: Sequence[Content] = ()) -> None:
        self._salt, self._block_size, self._contents = salt, block_size, contents

    def cover(self, token_ids: Sequence[int], num_blocks: int) -> None:
        size = self._block_size
        for first in range(len(self) * size, num_blocks * size, size):
            parent = self[-1].digest() if self else self._salt
            contents = self._contents_between(first, first + size) if self._contents else b""
            self.append(BlockKey.of(parent, token_ids[first : first + size], contents))

    def _contents_between(self, start: int, end: int) -> bytes:
        first = bisect.bisect_right(self._contents, start, key=lambda each: each.end)
        last = bisect.bisect_left(self._contents, end, key=lambda each: each.start)
        return b"".join(each.start.to_bytes(4) + each.digest for each in self._contents[first:last])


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
