"""Where a prompt's images lie among its tokens, and what follows from that for a step."""

import bisect
import itertools
from collections.abc import Sequence

from kv.prefix_cache import Content
from kv.specs import PoolSize
from model_executor.step import PlacedTile, ScheduledSequence, Step


class ImageSpans:
    def __init__(self, tiles: Sequence[PlacedTile], are_whole: bool, most_patches: int) -> None:
        """`are_whole` says that a tile's tokens see each other, so that no step may end among them."""
        self._tiles, self._are_whole, self._most_patches = tiles, are_whole, most_patches
        self._ends = [each.end for each in tiles]
        # After so many tiles.
        self._shifts = [0, *itertools.accumulate(t.tile.num_positions - t.tile.num_tokens for t in tiles)]
        self.contents = [Content(each.start, each.end, each.key) for each in tiles]

    def describe(self, item: ScheduledSequence) -> None:
        first = bisect.bisect_right(self._ends, item.start)
        item.rope_shift = self._shifts[first]
        if first < len(self._tiles):
            end = item.start + item.num_tokens
            item.tiles = list(itertools.takewhile(lambda each: each.start < end, self._tiles[first:]))

    def earliest_end(self, start: int) -> int:
        """Of a chunk that begins there."""
        tile = self._split_by(start + 1)
        return start + 1 if tile is None else tile.end

    def latest_end(self, start: int, limit: int) -> int:
        """Of a chunk that must end by `limit`. It is `start` if none can."""
        tile = self._split_by(limit)
        return limit if tile is None else max(tile.start, start)

    def paced(self, start: int, limit: int, step: Step) -> int:
        """Lowers a chunk's limit, so that the step's tiles do not keep the tower busy for long."""
        index = bisect.bisect_left(self._tiles, start, key=lambda each: each.start)
        if index == len(self._tiles):
            return limit
        begun = (each for item in step.sequences for each in item.tiles if each.start >= item.start)
        patches = sum(len(each.tile.pixels) for each in begun)
        for each in self._tiles[index:]:
            if each.start >= limit or (patches and patches + len(each.tile.pixels) > self._most_patches):
                return min(limit, each.start)
            patches += len(each.tile.pixels)
        return limit

    def fits(self, pool: PoolSize, num_tokens: int) -> bool:
        """A window must hold a whole tile beside the tokens that the tile's first one sees."""
        if not self._are_whole:
            return True
        more = pool.blocks_for(max(each.tile.num_tokens for each in self._tiles))
        held = (pool.blocks_in_reach(reach, num_tokens) + more for reach in pool.reaches)
        return sum(min(count, pool.blocks_for(num_tokens)) for count in held) <= pool.num_blocks

    def _split_by(self, end: int) -> PlacedTile | None:
        index = bisect.bisect_right(self._ends, end)
        if self._are_whole and index < len(self._tiles) and self._tiles[index].start < end:
            return self._tiles[index]
        return None
