"""One sequence's slots of recurrent state."""

from collections.abc import Iterable, Sequence

from kv.prefix_cache import BlockKey
from kv.slot_pool import SlotPool
from kv.specs import FROM_ZERO, StateSlots


class Recurrence:
    """A step overwrites the state that it reads, unless that is a snapshot or the step may be taken back.

    A snapshot is a state at the end of a block, under that block's key in the prefix cache. It is taken only
    if a slot is free, so a running sequence never has to wait for one.
    """

    def __init__(self, pool: SlotPool, block_size: int, takes_snapshots: bool) -> None:
        self._pool, self._block_size, self._takes_snapshots = pool, block_size, takes_snapshots
        # By the number of tokens that each sums up. The sequence holds a reference to all of them.
        self._slots: dict[int, int] = {}
        self._snapshots: set[int] = set()
        # Where the next step writes if the latest state is a snapshot, or there is none yet.
        self._spare: int | None = None
        # Lengths at which others will probably want to go on. Of the other snapshots, only the last is kept.
        self.wanted: set[int] = set()
        self._last_unwanted: BlockKey | None = None

    @property
    def held(self) -> list[int]:
        states = [self._slots[at] for at in sorted(self._slots)]
        return states if self._spare is None else [*states, self._spare]

    @property
    def has_another_slot(self) -> bool:
        return self._spare is not None or self._pool.num_free > 0

    def start(self, keys: Sequence[BlockKey]) -> None:
        """From the snapshot after these blocks, if there are any. The caller has checked `num_free`."""
        pool, length = self._pool, len(keys) * self._block_size
        if keys:
            slot = pool.prefix_cache.find(keys[-1])
            assert slot is not None
            pool.share(slot)
            self._slots[length] = slot
            if not pool.num_free:  # It was the only free slot, so the sequence takes it over.
                pool.prefix_cache.remove(slot)
                return
            self._snapshots.add(length)
        self._spare = pool.allocate()
        if keys:
            pool.pin(self._slots[length])

    def advance(self, start: int, end: int, tentative: bool) -> StateSlots:
        """A `tentative` step takes another slot, so that `cut` can go back to the state before it."""
        pool, read = self._pool, self._slots[start] if start else FROM_ZERO
        if start and start not in self._snapshots and not tentative:
            write = self._slots.pop(start)
        else:
            write, self._spare = pool.allocate() if self._spare is None else self._spare, None
        self._slots[end] = write
        if not self._takes_snapshots:
            return StateSlots(read, write)
        on_the_way = []
        for length in sorted(self.wanted) if end - start > 1 else ():
            if start < length < end and pool.num_free:
                self._slots[length] = pool.allocate()
                self._snapshots.add(length)
                on_the_way.append((length, self._slots[length]))
        if end % self._block_size == 0 and self.has_another_slot:
            self._spare = pool.allocate() if self._spare is None else self._spare
            self._snapshots.add(end)
        return StateSlots(read, write, tuple(on_the_way))

    def confirm(self, keys: Sequence[BlockKey], length: int) -> None:
        """No step will start before `length` any more."""
        if len(self._slots) == 1 and not self._snapshots:
            return
        cache = self._pool.prefix_cache
        for at in sorted(self._snapshots):
            if at <= length and cache.find(key := keys[at // self._block_size - 1]) is None:
                cache.add(key, self._slots[at])
                if at not in self.wanted:
                    self._pool.forget(self._last_unwanted)
                    self._last_unwanted = key
        self.settle(length)

    def settle(self, length: int) -> None:
        self._release([at for at in self._slots if at < length])

    def cut(self, length: int) -> None:
        self._release([at for at in self._slots if at > length])
        # A snapshot needs its spare back, which one of the released steps has taken.
        if length in self._snapshots and self._spare is None:
            self._spare = self._pool.allocate()

    def free(self) -> None:
        for slot in self.held:
            self._pool.release(slot)

    def _release(self, lengths: Iterable[int]) -> None:
        for at in sorted(lengths):
            self._pool.release(self._slots.pop(at))
            self._snapshots.discard(at)
