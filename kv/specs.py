"""What a layer keeps between steps, as plain numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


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


@dataclass(frozen=True)
class StateSpec:
    """A block has a slot for each of `block_size` tokens. With None, one block holds a whole sequence."""

    tensors: tuple[TensorSpec, ...]
    block_size: int | None = None


@dataclass(frozen=True)
class KeyValueFormat:
    """How an engine's attention layers store keys and values. `compilation.ops.cache` has the encodings."""

    block_size: int
    dtype: str
    # Whether a block keeps each head's keys, and each head's values, together in memory.
    heads_first: bool
    # Features that follow those of each key, and of each value, and hold their scales.
    scale_features: tuple[int, int] = (0, 0)

    def spec(self, num_heads: int, head_dim: int, value_dim: int | None = None) -> StateSpec:
        orders = ((1, 2, 0), (1, 0, 2)) if self.heads_first else ((), ())
        keys, values = (
            TensorSpec((self.block_size, num_heads, dim + extra), self.dtype, order)
            for dim, extra, order in zip(
                (head_dim, value_dim or head_dim), self.scale_features, orders, strict=True
            )
        )
        return StateSpec((keys, values), self.block_size)


# In place of a slot to read: a sequence's first token starts from zeros, and a drafted one from the row before.
FROM_ZERO, FROM_ROW_BEFORE = -1, -2


class StateSlots(NamedTuple):
    """Where recurrent layers find a sequence's state before its new tokens, and where they leave it."""

    read: int
    write: int
    # Each is a length that the sequence passes on the way, and a slot for its state at that length.
    snapshots: tuple[tuple[int, int], ...] = ()


class PoolSize(NamedTuple):
    """The blocks that one table draws on."""

    num_blocks: int
    block_size: int | None

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // (self.block_size or max(num_tokens, 1)))

    @property
    def most_tokens(self) -> float:
        """The longest sequence that the pool can hold."""
        return math.inf if self.block_size is None else self.num_blocks * self.block_size


@dataclass(frozen=True)
class StateLayout:
    """The state of a whole model. Layers whose blocks cover the same tokens share a table and its pool."""

    layers: tuple[StateSpec, ...]

    @cached_property
    def block_sizes(self) -> list[int | None]:
        """Of each table."""
        return list(dict.fromkeys(layer.block_size for layer in self.layers))

    @cached_property
    def block_bytes(self) -> list[int]:
        """For each table, what one of its block ids costs in all of its layers."""
        return [
            sum(part.nbytes for layer in self.layers if layer.block_size == size for part in layer.tensors)
            for size in self.block_sizes
        ]

    def table_of(self, layer: StateSpec) -> int:
        return self.block_sizes.index(layer.block_size)

    def pools(self, num_blocks: int) -> list[PoolSize]:
        """So many blocks for every table."""
        return [PoolSize(num_blocks, size) for size in self.block_sizes]
