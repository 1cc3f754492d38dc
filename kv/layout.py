"""Which tensors a model's state has, and which of them and which table each layer uses."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kv.specs import PoolSize, Reach, StateSpec, TensorSpec

# Each table costs the host some work at every step.
_MOST_TABLES = 8


class LayerPlace(NamedTuple):
    # Tables are numbered pool by pool.
    table: int
    tensors: range


class _Pool(NamedTuple):
    size: PoolSize
    # The numbers of each table's layers.
    groups: list[list[int]]


@dataclass(frozen=True)
class StateLayout:
    """Layers that see equally far share a table, and the pool of slots comes last.

    Where layers differ only in how far they see, they are cut into equal groups with a table each, and the
    n-th layers of all groups use the same tensors. One pool then serves them all, so that a block which a
    window gives back can go to any layer.
    """

    layers: tuple[StateSpec, ...]
    # One of the same model in other types, whose tables and pools this one copies.
    like: "StateLayout | None" = None
    # The numbers of a pipeline stage's layers. Only they get tensors, but all stages have the same tables.
    held: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if len(sizes := {layer.block_size for layer in self.layers} - {None}) > 1:
            raise ValueError(f"the layers of a model must agree on one block size, but they have {sizes}")

    def pools(self, blocks_per_table: int) -> list[PoolSize]:
        return [pool.size._replace(num_blocks=blocks_per_table * len(pool.groups)) for pool in self._pools]

    @cached_property
    def block_bytes(self) -> list[int]:
        """For each pool, what one of its blocks takes in all of its tensors.

        A pool that only other stages use counts one byte, so that it is they who limit its size.
        """
        pools = range(len(self._pools))
        return [sum(part.nbytes for part, own in self.tensors if own == pool) or 1 for pool in pools]

    @property
    def tensors(self) -> list[tuple[TensorSpec, int]]:
        """Each with the number of its pool, in the order in which layers first use them."""
        return self._placed[0]

    @property
    def places(self) -> list[LayerPlace]:
        return self._placed[1]

    @cached_property
    def _pools(self) -> list[_Pool]:
        if self.like is not None:
            return self.like._pools
        kinds: dict[tuple[int | None, Reach], list[int]] = defaultdict(list)
        for number, layer in sorted(enumerate(self.layers), key=lambda each: each[1].block_size is None):
            kinds[layer.block_size, layer.reach].append(number)
        families: dict[Hashable, list[list[int]]] = defaultdict(list)
        for kind, numbers in kinds.items():
            shapes = {self.layers[number].tensors for number in numbers}
            families[shapes.pop() if len(shapes) == 1 and kind[0] else kind].append(numbers)
        pools = []
        for family in families.values():
            size = _group_size([len(numbers) for numbers in family])
            groups = [group for kind in family for group in self._groups(kind, size)]
            firsts = [self.layers[group[0]] for group in groups]
            reaches = tuple(layer.reach for layer in firsts)
            pools.append(_Pool(PoolSize(0, firsts[0].block_size, reaches), groups))
        return pools

    def _groups(self, kind: list[int], size: int) -> list[list[int]]:
        if self.held is None:
            return [kind[first : first + size] for first in range(0, len(kind), size)]
        # Neighbours then share tensors, so that a stage needs only its part of them.
        count = -(-len(kind) // size)
        return [kind[first::count] for first in range(count)]

    @cached_property
    def _placed(self) -> tuple[list[tuple[TensorSpec, int]], list[LayerPlace]]:
        tables = [(number, group) for number, pool in enumerate(self._pools) for group in pool.groups]
        homes = {
            layer: (table, pool, column)
            for table, (pool, group) in enumerate(tables)
            for column, layer in enumerate(group)
        }
        tensors: list[tuple[TensorSpec, int]] = []
        columns: dict[tuple[int, int], range] = {}
        places = []
        for number in range(len(self.layers)) if self.held is None else self.held:
            layer, (table, pool, column) = self.layers[number], homes[number]
            if (pool, column) not in columns:
                columns[pool, column] = range(len(tensors), len(tensors) + len(layer.tensors))
                tensors += [(part, pool) for part in layer.tensors]
            places.append(LayerPlace(table, columns[pool, column]))
        return tensors, places


def _group_size(counts: Sequence[int]) -> int:
    """The one that leaves the least unused in each kind's last group, and then has the fewest tables."""

    def cost(size: int) -> tuple[int, float, int]:
        tables = [-(-count // size) for count in counts]
        unused = sum(-count % size / count for count in counts)
        return max(sum(tables), _MOST_TABLES), unused, sum(tables)

    return min(range(1, max(counts) + 1), key=cost)
