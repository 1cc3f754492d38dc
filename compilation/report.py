"""What an engine compiled and captured, and how that has been used since."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

_follower: ContextVar[Callable[[str], None] | None] = ContextVar("follower", default=None)
# When a command's process began, by `perf_counter`, until its first start has counted that time.
process_launch: list[float] = []


@contextlib.contextmanager
def following_phases(follower: Callable[[str], None]) -> Iterator[None]:
    """It is told the name of each phase of a start that is made inside, as that phase begins."""
    token = _follower.set(follower)
    try:
        yield
    finally:
        _follower.reset(token)


def announce(phase: str) -> None:
    if follower := _follower.get():
        follower(phase)


@dataclass
class BucketReport:
    # "piecewise", "full", or "full_decode", which holds the output projection too.
    kind: str
    size: int
    replays: int = 0
    padded_tokens: int = 0


@dataclass
class CompileReport:
    # What the cache held, even if a dump then had the program compiled again.
    cache_hit: bool = False
    cache_miss_reason: str | None = None
    # Whether the next start will find the program in the cache.
    cache_stored: bool = False
    # Whether the weights came from the cache, already packed.
    weights_cache_hit: bool = False
    # Compilations that this engine ran: one for each distinct piece, and under Inductor for each size range.
    compilations: int = 0
    pass_matches: dict[str, int] = field(default_factory=dict)
    pieces: int = 0
    distinct_pieces: int = 0
    buckets: list[BucketReport] = field(default_factory=list)
    ungraphed_steps: int = 0
    # Ops that a launch list on CPU calls from Python, between its native stretches.
    unrecorded_ops: list[str] = field(default_factory=list)
    # Of a vision tower: what the passes did to it, and how many tiles of images it has run on.
    tower_pass_matches: dict[str, int] = field(default_factory=dict)
    encoded_tiles: int = 0
    startup_seconds: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        announce(phase)
        start = time.perf_counter()
        yield
        self.startup_seconds[phase] = self.startup_seconds.get(phase, 0.0) + time.perf_counter() - start

    def describe_startup(self) -> str:
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in self.startup_seconds.items())
        cache = "; compile cache hit" if self.cache_hit else ""
        return f"{sum(self.startup_seconds.values()):.1f} s ({phases}){cache}"
