"""What enters and leaves the prefix cache, as the maps that vLLM publishes."""

from collections.abc import Sequence
from typing import Any

from kv.prefix_cache import BlockKey
from kv.specs import Reach

Event = dict[str, Any]
STORED, REMOVED, CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"
# vLLM's names for the engine's own pools, on any device, and for blocks that are offloaded to the host.
IN_POOL, ON_HOST = "GPU", "CPU"
# An adapter's id and name.
AdapterLabel = tuple[int | None, str | None]
NO_ADAPTER: AdapterLabel = None, None


def block_hash(key: BlockKey) -> int:
    return int.from_bytes(key.digest()[:8])


class Journal:
    """Neighbouring changes of one kind share an event. It begins with an empty cache."""

    def __init__(self, block_size: int, reaches: Sequence[Reach | None]) -> None:
        """`reaches` has an entry for each group of layers, which is None for the recurrent ones."""
        self.events: list[Event] = [{"type": CLEARED}]
        self._block_size, self._kinds = block_size, [_kind_of(reach) for reach in reaches]

    def stored(self, group: int, key: BlockKey, adapter: AdapterLabel) -> None:
        parent = None if key.is_first else int.from_bytes(key.parent[:8])
        event = self._latest(STORED, IN_POOL, group)
        if event is None or event["block_hashes"][-1] != parent:
            event = self._begin_stored(IN_POOL, group, parent, adapter)
        event["block_hashes"].append(block_hash(key))
        event["token_ids"] += key.token_ids

    def stored_on_host(self, group: int, hashed: int) -> None:
        """Its tokens came with the event that stored it in the pool."""
        event = self._latest(STORED, ON_HOST, group) or self._begin_stored(ON_HOST, group, None, NO_ADAPTER)
        event["block_hashes"].append(hashed)

    def removed(self, group: int, hashed: int, medium: str = IN_POOL) -> None:
        if event := self._latest(REMOVED, medium, group):
            event["block_hashes"].append(hashed)
        else:
            self.events.append(
                {"type": REMOVED, "block_hashes": [hashed], "medium": medium, "group_idx": group}
            )

    def take(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def _latest(self, kind: str, medium: str, group: int) -> Event | None:
        for event in self.events[-1:]:
            if event["type"] == kind and event["medium"] == medium and event["group_idx"] == group:
                return event
        return None

    def _begin_stored(self, medium: str, group: int, parent: int | None, adapter: AdapterLabel) -> Event:
        event = {
            "type": STORED,
            "block_hashes": [],
            "parent_block_hash": parent,
            "token_ids": [],
            "block_size": self._block_size,
            "lora_id": adapter[0],
            "medium": medium,
            "lora_name": adapter[1],
            "group_idx": group,
            **self._kinds[group],
        }
        self.events.append(event)
        return event


def _kind_of(reach: Reach | None) -> Event:
    if reach is None:
        return {"kv_cache_spec_kind": "mamba"}
    if reach.window:
        return {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": reach.window}
    return {"kv_cache_spec_kind": "chunked_local_attention" if reach.chunk else "full_attention"}
