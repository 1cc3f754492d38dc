"""Reads a text that is still growing.

A reader is a generator, which yields when it needs more text. It decides nothing until further text could not
change the decision, so its result does not depend on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Literal, TypeVar

from compiled_llm.chat.conversation import Event
from compiled_llm.engine.stops import safe_length
from compiled_llm.requests.thoughts import Stage

T = TypeVar("T")
Reader = Generator[None, None, T]
Prose = Literal["thought", "text"]

_NOT_SPACE = re.compile(r"\S")
# "<" is no JSON, so a tag ends a value that the model has left open.
_JSON_SYNTAX = re.compile(r'["{}\[\]<]')
_STRING_SYNTAX = re.compile(r'["\\]')
# How often a text may be read over. A whole call is read up to three times.
_MAX_PASSES = 16


class Scanner:
    def __init__(self, primer: str) -> None:
        """`primer` is the part of the reply that the prompt already holds."""
        self.text = primer
        self.has_ended = False
        self.at = 0
        # The end of the last prose, without the whitespace after it.
        self.prose_end = 0
        self.stage: Stage = None
        self.num_calls = 0
        self.events: list[Event] = []
        self._primer_length = len(primer)
        self._num_read = self._furthest = 0

    @property
    def is_overworked(self) -> bool:
        """Text that proves to be no call is read again, which thousands of openers would make quadratic."""
        return self._num_read > _MAX_PASSES * self._furthest

    def say(self, kind: Prose, start: int, end: int) -> None:
        if text := self.text[max(start, self._primer_length) : end]:
            self.events.append(Event(kind, text))

    def begin_call(self, name: str) -> None:
        self.num_calls += 1
        self.events.append(Event("call", name))

    def add_arguments(self, text: str) -> None:
        if text:
            self.events.append(Event("arguments", text))

    def end_call(self, is_whole: bool) -> None:
        self.events.append(Event("call_end" if is_whole else "call_cut"))

    def skip_space(self) -> Reader[None]:
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if self.has_ended:
                return
            yield
        self.at = found.start()

    def take(self, *markers: str, after_space: bool = True) -> Reader[str | None]:
        """Moves past the marker that comes next, and returns it. If none does, it stays where it was."""
        start = self.at
        if after_space:
            yield from self.skip_space()
        while True:
            for marker in markers:
                if self.text.startswith(marker, self.at):
                    self.at += len(marker)
                    return marker
            if self.has_ended or not any(
                m.startswith(self.text[self.at : self.at + len(m)]) for m in markers
            ):
                self.at = start
                return None
            yield

    def sees(self, *markers: str) -> Reader[bool]:
        """Whether a marker comes next, after any whitespace. It does not move."""
        start = self.at
        found = yield from self.take(*markers)
        self.at = start
        return found is not None

    def until(
        self, *markers: str, each: Callable[[str], None] | None = None
    ) -> Reader[tuple[str, str | None]]:
        """Moves past the first marker, and returns the text before it, and the marker or None at the end.

        `each` gets that text in pieces, as soon as they are certain.
        """
        start = self.at
        while True:
            match = _any_of(markers).search(self.text, self.at) if markers else None
            end, found = (match.start(), match[0]) if match else (len(self.text), None)
            if not (found or self.has_ended):
                end = max(self.at, safe_length(self.text, list(markers)))
            piece, self.at = self.text[self.at : end], end
            if each and piece:
                each(piece)
            if found or self.has_ended:
                self.at += len(found or "")
                return self._read(start, end), found
            yield

    def prose(self, kind: Prose, *markers: str) -> Reader[str | None]:
        """Says the text up to a marker, and returns that. Whitespace before a marker is layout, not text."""

        def say(piece: str) -> None:
            if length := len(piece.rstrip() if markers else piece):
                end = self.at - len(piece) + length
                self.say(kind, self.prose_end, end)
                self.prose_end = end

        self.prose_end = self.at
        _, marker = yield from self.until(*markers, each=say)
        if marker is None:
            self.say(kind, self.prose_end, self.at)
        return marker

    def json_value(self, each: Callable[[str], None] | None = None) -> Reader[tuple[str, bool]]:
        """Moves past the object that must come next. Returns it, and whether it is whole."""
        yield from self.skip_space()
        start = given = self.at
        depth, in_string, is_whole = 0, False, None
        while True:
            while is_whole is None:
                found = (_STRING_SYNTAX if in_string else _JSON_SYNTAX).search(self.text, self.at)
                self.at = found.start() if found else len(self.text)
                if found is None or (found[0] == "\\" and found.end() == len(self.text)):
                    break
                if found[0] == "<":
                    is_whole = False
                    break
                self.at += 2 if found[0] == "\\" else 1
                in_string ^= found[0] == '"'
                depth += (found[0] in "{[") - (found[0] in "}]")
                if depth <= 0 and not in_string:
                    is_whole = True
            if is_whole is None and self.has_ended:
                self.at, is_whole = len(self.text), False
            if each:
                each(self.text[given : self.at])
                given = self.at
            if is_whole is not None:
                return self._read(start, self.at), is_whole
            yield

    def _read(self, start: int, end: int) -> str:
        self._num_read += end - start
        self._furthest = max(self._furthest, end)
        return self.text[start:end]


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
