"""The pool of slots, which protects the snapshots that have proved useful."""

from collections import OrderedDict

from kv.block_pool import BlockPool
from kv.specs import PoolSize

_PINNED_SHARE = 4
# One for a prefix that others share, and one for the prompt's end.
_ROOM_FOR_SNAPSHOTS = 2


class SlotPool(BlockPool):
    """Slots are few, so under load every free one is soon taken, and no system prompt would stay cached."""

    def __init__(self, size: PoolSize) -> None:
        super().__init__(size)
        # The pool holds a reference to each. Least recently hit first.
        self.pinned: OrderedDict[int, None] = OrderedDict()
        self.room_for_snapshots = min(_ROOM_FOR_SNAPSHOTS, size.num_blocks // _PINNED_SHARE)

    @property
    def num_in_use(self) -> int:
        return super().num_in_use - sum(self.ref_count(slot) == 1 for slot in self.pinned)

    def pin(self, slot: int) -> None:
        if slot not in self.pinned:
            self.share(slot)
        self.pinned[slot] = None
        self.pinned.move_to_end(slot)
        if len(self.pinned) > self.size.num_blocks // _PINNED_SHARE:
            self.release(self.pinned.popitem(last=False)[0])
