"""What the ranks' host has to offer, be it this machine, several, or a Ray cluster."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

LOOPBACK = "127.0.0.1"
# A node from which nothing comes for so long is taken for lost.
SILENCE_SECONDS = 4


class RankFailedError(RuntimeError):
    """A rank has died or failed, and the others have been stopped."""


def silence_of(node: str) -> RankFailedError:
    return RankFailedError(
        f"{node} has been silent for {SILENCE_SECONDS} seconds: it has died, or its link is cut"
    )


class Place(NamedTuple):
    """Where a rank runs."""

    # The address at which the other ranks reach it.
    host: str
    threads: int
    # Among the GPUs that its process sees.
    gpu: int = 0


class Executor(Protocol):
    """Runs a `Rank` in a process of its own for each place. A rank that has died raises RankFailedError."""

    places: list[Place]

    def send(self, message: bytes) -> None:
        """To every rank, each of which answers its messages in order. Another thread may be receiving."""

    def receive(self, ranks: Collection[int], timeout: float) -> dict[int, bytes]:
        """The next answer of each of these ranks that has one, as soon as any has."""

    def kill(self, failure: str | None = None) -> None:
        """Ends the ranks. Any thread may call this, at any time."""

    def close(self) -> None:
        """Frees the rest, after `kill`."""
