"""Finds stop strings in growing text."""

from typing import NamedTuple


class StopMatch(NamedTuple):
    end: int
    start: int
    string: str


def find_stop(text: str, num_new: int, stops: list[str]) -> StopMatch | None:
    """Of the stops that end in the last `num_new` characters, the first to end, and of those the longest.

    That is the one a reader meets first, however the text was cut into tokens.
    """
    matches = []
    for stop in stops:
        start = text.find(stop, max(len(text) - num_new - len(stop) + 1, 0))
        if start >= 0:
            matches.append(StopMatch(start + len(stop), start, stop))
    return min(matches, default=None)


def safe_length(text: str, stops: list[str]) -> int:
    """How much of the text can be shown: all but an ending that may yet turn out to begin a stop."""
    longest = max(map(len, stops), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        ending = text[start:]
        if any(stop.startswith(ending) for stop in stops):
            return start
    return len(text)
