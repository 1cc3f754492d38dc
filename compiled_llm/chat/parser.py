"""Turns the text of a reply into events."""

import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

from compiled_llm.chat.conversation import Event
from compiled_llm.chat.scanner import Reader, Scanner


class EventSource(Protocol):
    def feed(self, text: str, is_last: bool) -> list[Event]: ...


class Scanning:
    """The EventSource of a built-in format."""

    def __init__(self, read: Callable[[Scanner], Reader[None]], primer: str) -> None:
        self._scanner = scanner = Scanner(primer)
        self._reader = read(scanner)
        next(self._reader, None)
        self.first_stage = scanner.stage
        # A call that the prompt has begun belongs to the reply. Those that it has finished do not.
        ends = [at + 1 for at, event in enumerate(scanner.events) if event.kind in ("call_end", "call_cut")]
        del scanner.events[: max(ends, default=0)]

    def feed(self, text: str, is_last: bool) -> list[Event]:
        scanner = self._scanner
        scanner.text += text
        scanner.has_ended = is_last
        next(self._reader, None)
        events, scanner.events = scanner.events, []
        return events


class ReplyParser:
    """How the text is cut into pieces changes only how the text of the events is cut."""

    def __init__(self, source: EventSource, several_calls: bool = True) -> None:
        self._source = source
        self._several_calls = several_calls
        self._num_calls = 0
        self._has_cut_call = False

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and none of them breaks off inside its arguments."""
        return self._num_calls > 0 and not self._has_cut_call

    def feed(self, text: str, is_last: bool) -> list[Event]:
        events = list(self._wanted(self._source.feed(text, is_last)))
        if len(events) < 2:
            return events
        # No kind that must stay apart can follow itself.
        runs = itertools.groupby(events, lambda event: event.kind)
        return [Event(kind, "".join(event.text for event in run)) for kind, run in runs]

    def _wanted(self, events: list[Event]) -> Iterator[Event]:
        for event in events:
            self._num_calls += event.kind == "call"
            if event.kind in ("thought", "text") or self._several_calls or self._num_calls == 1:
                self._has_cut_call |= event.kind == "call_cut"
                yield event
