"""What a layer keeps between steps, as plain numbers."""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}


@dataclass(frozen=True)
class TensorSpec:
    """One block of a tensor. The whole tensor has a dimension of blocks before these."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    # The dimensions as they lie in memory, outermost first. By default they lie as they are listed.
    order: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ELEMENT_BYTES[self.dtype]


class Reach(NamedTuple):
    """A token sees the last `window` tokens, or those of its own `chunk`. 0 is no limit."""

    window: int = 0
    chunk: int = 0

    @property
    def span(self) -> int:
        """The most tokens that one sees, or 0 for all."""
        return min(filter(None, self), default=0)

    def first_visible(self, position: int) -> int:
        in_window = max(position + 1 - self.window, 0) if self.window else 0
        return max(in_window, position - position % self.chunk) if self.chunk else in_window


EVERY_TOKEN = Reach()


@dataclass(frozen=True)
class StateSpec:
    """A block has room for `block_size` tokens. With None it is a slot, which sums up a whole sequence."""

    tensors: tuple[TensorSpec, ...]
    block_size: int | None = None
    # Blocks beyond it are given back, and must not be read.
    reach: Reach = EVERY_TOKEN


@dataclass(frozen=True)
class KeyValueFormat:
    """How an engine's attention layers store keys and values. `compilation.ops.cache` has the encodings."""

    block_size: int
    dtype: str
    # Whether a block keeps each head's keys, and each head's values, together in memory.
    heads_first: bool
    # Features that follow those of each key, and of each value, and hold their scales.
    scale_features: tuple[int, int] = (0, 0)

    def spec(
        self, num_heads: int, head_dim: int, value_dim: int | None = None, reach: Reach = EVERY_TOKEN
    ) -> StateSpec:
        orders = ((1, 2, 0), (1, 0, 2)) if self.heads_first else ((), ())
        keys, values = (
            TensorSpec((self.block_size, num_heads, dim + extra), self.dtype, order)
            for dim, extra, order in zip(
                (head_dim, value_dim or head_dim), self.scale_features, orders, strict=True
            )
        )
        return StateSpec((keys, values), self.block_size, reach)


# In place of a slot to read: a first token starts from zeros, and a drafted one from the row before.
FROM_ZERO, FROM_ROW_BEFORE = -1, -2


class StateSlots(NamedTuple):
    """Where recurrent layers find a sequence's state before its new tokens, and where they leave it."""

    read: int
    write: int
    # Each is a length that the sequence passes on the way, and a slot for its state at that length.
    snapshots: tuple[tuple[int, int], ...] = ()


class PoolSize(NamedTuple):
    """A pool of blocks, or with a `block_size` of None the pool of slots."""

    num_blocks: int
    block_size: int | None
    # A sequence has a table in the pool for each.
    reaches: tuple[Reach, ...] = (EVERY_TOKEN,)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // (self.block_size or max(num_tokens, 1)))

    def blocks_in_reach(self, reach: Reach, num_tokens: int) -> int:
        """The most that one table holds while a sequence grows to this length, a token at a time."""
        whole = self.blocks_for(num_tokens)
        return min(whole, self.blocks_for(reach.span - 1) + 1) if reach.span else whole

    def held_by(self, num_tokens: int) -> int:
        return sum(self.blocks_in_reach(reach, num_tokens) for reach in self.reaches)

    @property
    def most_tokens(self) -> float:
        """The longest sequence that the pool can hold."""
        size, counts = self.block_size or 1, range(1, self.num_blocks + 2)
        fitting = bisect.bisect_right(counts, self.num_blocks, key=lambda count: self.held_by(count * size))
        return math.inf if fitting == len(counts) else fitting * size
