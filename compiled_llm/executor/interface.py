"""What the ranks' host has to offer, be it this machine or a Ray cluster."""

from typing import NamedTuple, Protocol

LOOPBACK = "127.0.0.1"


class RankFailedError(RuntimeError):
    """A rank has died or failed, and the others have been stopped."""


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
        """To every rank, once all have answered the message before."""

    def receive(self, timeout: float) -> dict[int, bytes]:
        """The answers that have come, by rank, as soon as there is one."""

    def kill(self) -> None:
        """Ends the ranks. Any thread may call this, at any time."""

    def close(self) -> None:
        """Frees the rest, after `kill`."""
