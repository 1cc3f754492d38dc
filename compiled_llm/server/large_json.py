"""Writes JSON of any size without holding up the event loop or the engine's thread.

A thread alone would not do: `json.dumps` keeps the GIL to its end, and Python code keeps it for 5 ms at a
time, which the engine would wait again after each of a step's kernels.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

COMPACT = json.JSONEncoder(separators=(",", ":"), check_circular=False)
# As many values as are written in under a millisecond.
SMALL = 2048
_CHARACTERS_PER_VALUE = 64
_TURN_SECONDS = 0.0005
# Not the loop's own threads, which every request needs in order to begin.
_threads = ThreadPoolExecutor(8, "large-replies")


async def off_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


def paced(items: Iterable[T]) -> Iterator[T]:
    """The items, for a loop that is to let other threads run often."""
    began = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - began > _TURN_SECONDS:
            time.sleep(1e-6)
            began = time.perf_counter()


async def encode(value: Any, encoder: json.JSONEncoder = COMPACT) -> list[bytes]:
    """The pieces of the value's JSON."""
    if _is_small(value):
        return [encoder.encode(value).encode()]
    return await off_loop(lambda: Writer(encoder).pieces(value))


class Writer:
    """Writes in short calls. A large part that occurs again is written once, and shares its pieces."""

    def __init__(self, encoder: json.JSONEncoder = COMPACT) -> None:
        self._encoder = encoder
        # By id. Each value is kept, so that no other can get its id.
        self._written: dict[int, tuple[Any, list[bytes]]] = {}

    def pieces(self, value: Any) -> list[bytes]:
        if _is_small(value):
            return [self._encoder.encode(value).encode()]
        if id(value) not in self._written:
            empty = self._encoder.encode(type(value)()).encode()
            self._written[id(value)] = value, [empty[:1], *paced(self._inside(value)), empty[1:]]
        return self._written[id(value)][1]

    def _inside(self, value: Any) -> Iterator[bytes]:
        """What stands between the brackets or quotes."""
        if _is_small(value):
            yield self._encoder.encode(value)[1:-1].encode()
        elif len(value) > 1:
            kind, middle = type(value), len(value) // 2
            items = list(value.items()) if kind is dict else value
            yield from self._inside(kind(items[:middle]))
            if kind is not str:
                yield self._encoder.item_separator.encode()
            yield from self._inside(kind(items[middle:]))
        elif isinstance(value, dict):
            ((key, item),) = value.items()
            yield (self._encoder.encode(str(key)) + self._encoder.key_separator).encode()
            yield from self.pieces(item)
        else:
            yield from self.pieces(value[0])


def _is_small(value: Any) -> bool:
    room, pending = SMALL, [value]
    for each in pending:
        if type(each) is str:
            room -= len(each) // _CHARACTERS_PER_VALUE
        elif type(each) is dict or type(each) is list:
            room -= len(each)
            if room < 0:
                return False
            pending += each.values() if type(each) is dict else each
    return room >= 0
