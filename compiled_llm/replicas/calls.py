"""Many calls on one replica, carried by few of Ray's messages.

A message costs about as much CPU as a token. So all calls share one stream of results, with one message for
each step of the engine, and orders that wait together are sent together.
"""

import asyncio
from typing import Any, Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")

# The methods of a Service.
Method = Literal["respond", "answer", "control", "administer", "metrics"]


class Order(NamedTuple):
    """Begins or cancels a call."""

    call: int
    method: Method | Literal["cancel"]
    arguments: tuple[Any, ...] = ()


class Result(NamedTuple):
    call: int
    # For "respond" an ASGI message, and otherwise what the method returned.
    value: Any
    is_last: bool


class Mailbox(Generic[T]):
    """A queue whose one reader takes all that has arrived."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._filled = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._filled.set()

    async def take(self) -> list[T]:
        await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items
