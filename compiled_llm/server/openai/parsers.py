"""Separates reasoning and tool calls from a reply. How the text is cut into pieces changes no result."""

import json
import re
from dataclasses import dataclass, field

from compiled_llm.engine.stops import safe_length

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')


@dataclass(slots=True)
class CallDelta:
    index: int
    # Only in the first delta of a call.
    name: str | None
    arguments: str


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    # At most one for each call.
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """A state machine. Each state takes what it can from the pending text, and may name the next state."""

    def __init__(self, reasoning: str | None, max_calls: float) -> None:
        """`reasoning` is as in StructuredOutputsParams. With `max_calls` 0, a tool call is plain text."""
        self.num_calls = 0
        self._max_calls = max_calls
        self._state = {"optional": self._opening, "open": self._thinking, None: self._content}[reasoning]
        self._pending = ""
        self._is_last = False
        self._delta = Delta()
        # Whitespace after a tag is layout, not text.
        self._after_tag = reasoning == "open"
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and none that is returned breaks off inside its arguments."""
        is_cut = self._state == self._arguments and self.num_calls <= self._max_calls
        return self.num_calls > 0 and not is_cut

    def feed(self, text: str, is_last: bool) -> Delta:
        self._pending += text
        self._is_last, self._delta = is_last, Delta()
        state = None
        while state != self._state:
            state = self._state
            state()
        self._delta.calls = [call for call in self._delta.calls if call.index < self._max_calls]
        return self._delta

    def _opening(self) -> None:
        text = self._pending.lstrip()
        if text.startswith(THINK_OPEN):
            self._pending, self._after_tag, self._state = text.removeprefix(THINK_OPEN), True, self._thinking
        elif self._is_last or not THINK_OPEN.startswith(text):
            self._state = self._content

    def _thinking(self) -> None:
        text, found = self._take_until(THINK_CLOSE)
        self._delta.reasoning += text
        if found:
            self._after_tag, self._state = True, self._content

    def _content(self) -> None:
        text, found = self._take_until(CALL_OPEN if self._max_calls else None)
        self._delta.content += text
        if found:
            self._state = self._call

    def _call(self) -> None:
        if head := _CALL_HEAD.match(self._pending):
            self._begin_call(head[1], "")
            self._pending, self._state = self._pending[head.end() :], self._arguments
        elif CALL_CLOSE in self._pending or self._is_last:
            # Not in the usual order, so it can be read only as a whole. What is no call at all stays text.
            text, close, self._pending = self._pending.partition(CALL_CLOSE)
            if call := _read_call(text):
                self._begin_call(*call)
            else:
                self._delta.content += CALL_OPEN + text + close
            self._after_tag, self._state = call is not None, self._content

    def _arguments(self) -> None:
        end = self._end_of_object()
        text = self._pending[:end]
        self._pending = self._pending[len(text) :]
        if self._delta.calls:
            self._delta.calls[-1].arguments += text
        elif text:
            self._delta.calls.append(CallDelta(self.num_calls - 1, None, text))
        if end is not None:
            self._state = self._call_end

    def _call_end(self) -> None:
        _, found = self._take_until(CALL_CLOSE)
        if found:
            self._after_tag, self._state = True, self._content

    def _begin_call(self, name: str, arguments: str) -> None:
        self._delta.calls.append(CallDelta(self.num_calls, name, arguments))
        self.num_calls += 1

    def _take_until(self, tag: str | None) -> tuple[str, bool]:
        """The text before a tag, and whether the tag has come. What may yet lead up to it stays pending."""
        text = self._pending.lstrip() if self._after_tag else self._pending
        if tag and tag in text:
            before, _, self._pending = text.partition(tag)
            return before.rstrip(), True
        ready = text[: safe_length(text, [tag])].rstrip() if tag and not self._is_last else text
        self._pending = text[len(ready) :]
        self._after_tag = self._after_tag and not ready
        return ready, False

    def _end_of_object(self) -> int | None:
        for index, character in enumerate(self._pending):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


def _read_call(text: str) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    return call["name"], arguments if isinstance(arguments, str) else json.dumps(
        arguments, ensure_ascii=False
    )
