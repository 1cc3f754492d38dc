"""Chooses a request's replica: the one that has seen most of its prefix, unless that one is much busier."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import xxhash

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
        # Least recently used first.
        self._seen: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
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
        seen = self._seen[chosen]
        # Backwards, so that a prefix is forgotten from its end.
        for key in reversed(keys):
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > _REMEMBERED_CHUNKS:
            seen.popitem(last=False)
        return chosen

    def forget(self, index: int) -> None:
        self._seen[index].clear()

    def _match(self, index: int, keys: list[int]) -> int:
        seen = self._seen[index]
        return next((length for length, key in enumerate(keys) if key not in seen), len(keys))
