"""Many calls on one replica, carried by few of Ray's messages.

A message costs about as much CPU as a token. So all calls share one stream of results, with one message for
each step of the engine, and orders that wait together are sent together.
"""

import asyncio
from typing import Any, Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")

# The methods of an EngineService.
Method = Literal["respond", "answer", "prefill", "control", "administer", "check_health", "metrics"]
# In place of a call's number, for a list of changes to the prefix cache.
EVENTS = -1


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


class PromptBlocks(NamedTuple):
    """A value that comes before the others of a call that runs a prompt."""

    hashes: list[int]


class Mailbox(Generic[T]):
    """A queue whose one reader takes all that has arrived."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._filled = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._filled.set()

    def put_along(self, item: T) -> None:
        """It is taken with the next that is put."""
        self._items.append(item)

    async def take(self) -> list[T]:
        await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items
