"""Chooses a request's replica: the one that holds most of its prefix, unless that one is much busier.

The endpoint has no tokenizer. A replica says which blocks a prompt has, and its events say which it holds.
"""

import contextlib
import functools
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import xxhash

from kv.events import CLEARED, STORED, Event

# Each is about a block of the cache, the least that can be reused.
_CHUNK_CHARACTERS = 64
_CHUNK_TOKENS = 16
_MAX_CHUNKS = 2048
# For each replica. It stands for about a million tokens.
_REMEMBERED_CHUNKS = 65536
# How many more requests than the idlest one a replica may have, and still be chosen: this many, or a quarter.
_SLACK = 3


def prefix_keys(body: Mapping[str, Any], tenant: int = 0) -> list[int]:
    """A key for each whole chunk of the prompt, which stands for all up to its end.

    The body is not yet checked, and need not be: the keys affect only speed.
    """
    prompt = body.get("prompt")
    if prompt is None:
        turns = body.get("messages") or body.get("input")
        # As a later request, which continues this one, has it.
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        system = body.get("instructions") or _last_block(body.get("system"))
        prompt = json.dumps([body.get("tools"), system, turns], ensure_ascii=False, sort_keys=True)
    elif isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        return []
    size = _CHUNK_CHARACTERS if isinstance(prompt, str) else _CHUNK_TOKENS
    # Blocks are shared only within an adapter, an API key and a salt.
    running = xxhash.xxh3_64(repr((body.get("model"), tenant, body.get("cache_salt"))).encode())
    keys = []
    for start in range(0, size * min(len(prompt) // size, _MAX_CHUNKS), size):
        running.update(repr(prompt[start : start + size]).encode())
        keys.append(running.intdigest())
    return keys


def _last_block(system: Any) -> Any:
    """Claude Code begins with a block that differs in each request, and never reaches the prompt."""
    return system[-1] if isinstance(system, list) and system else system


class Router:
    def __init__(self, num_replicas: int) -> None:
        # By a chunk's key, the hashes of the blocks at its place in the prompt. Least recently used first.
        self._blocks: OrderedDict[int, Sequence[int]] = OrderedDict()
        # For each replica: how many groups and media hold each block, and how many open requests have a key.
        self._held = [Counter[int]() for _ in range(num_replicas)]
        self._coming = [Counter[int]() for _ in range(num_replicas)]
        self._turn = 0
        self._last_turn = [0] * num_replicas

    def choose(self, keys: list[int], loads: Mapping[int, int]) -> int:
        """`loads` has the number of open requests of each replica that is alive."""
        least = min(loads.values())
        chosen = min(
            (index for index, load in loads.items() if load <= least + max(_SLACK, least // 4)),
            key=lambda index: (-self._match(index, keys), loads[index], self._last_turn[index]),
        )
        self._turn += 1
        self._last_turn[chosen] = self._turn
        return chosen

    @contextlib.contextmanager
    def serving(self, index: int, keys: list[int]) -> Iterator[Callable[[list[int]], None]]:
        """While a request is open, its prefix counts as held. Yields what takes the hashes of its blocks."""
        self._coming[index].update(keys)
        try:
            yield functools.partial(self._learn, keys)
        finally:
            _count_down(self._coming[index], keys)

    def follow(self, index: int, events: Sequence[Event]) -> None:
        for event in events:
            if event["type"] == CLEARED:
                self._held[index].clear()
            elif event["type"] == STORED:
                self._held[index].update(event["block_hashes"])
            else:
                _count_down(self._held[index], event["block_hashes"])

    def forget(self, index: int) -> None:
        self._held[index].clear()

    def _learn(self, keys: list[int], hashes: list[int]) -> None:
        """Chunks and blocks are matched by their share of the prompt."""
        # Backwards, so that a prefix is forgotten from its end.
        for place, key in reversed(list(enumerate(keys))):
            first, last = (count * len(hashes) // len(keys) for count in (place, place + 1))
            self._blocks[key] = hashes[first : max(last, first + 1)]
            self._blocks.move_to_end(key)
        while len(self._blocks) > _REMEMBERED_CHUNKS * len(self._held):
            self._blocks.popitem(last=False)

    def _match(self, index: int, keys: list[int]) -> int:
        """From the end, since windows and recurrent layers go on without the blocks before."""
        held, coming = self._held[index].keys(), self._coming[index]
        for length in range(len(keys), 0, -1):
            if keys[length - 1] in coming or not held.isdisjoint(self._blocks.get(keys[length - 1], ())):
                return length
        return 0


def _count_down(counts: Counter[int], keys: Sequence[int]) -> None:
    for key in keys:
        if (left := counts.pop(key, 0) - 1) > 0:
            counts[key] = left
