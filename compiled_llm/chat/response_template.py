"""Reads replies as a checkpoint's own `response_template` says, with Transformers' ResponseParser."""

import json
import re
from collections.abc import Iterator
from typing import Any

from compiled_llm.chat.conversation import Event, Json, Tool
from compiled_llm.chat.scanner import Prose

_PROSE: dict[str, Prose] = {
    "content": "text",
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "thought"),
}
# Fed no more than this, the parser cannot pass both the start and the end of a call at once.
_PIECE = re.compile(r"\w+|\W")
_FAILURES = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ResponseTemplate:
    def __init__(self, definition: Json) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.loaded = load_response_template(definition)
        self._spelling = json.dumps(definition, ensure_ascii=False).replace("\\", "")

    def uses(self, token: str) -> bool:
        patterns = [each for field in self.loaded.fields.values() for each in (field.open_re, field.close_re)]
        return token in self._spelling or any(each and each.fullmatch(token) for each in patterns)

    def primer(self, prompt: str) -> str:
        """The part of the reply that the prompt holds. Without the anchor, that would be users' text."""
        tail = self.loaded.truncate_past_last_anchor(prompt)
        return "" if tail == prompt else tail


class TemplateReading:
    """The EventSource of a ResponseTemplate. A call comes whole, and one that cannot be read stays text."""

    def __init__(self, template: ResponseTemplate, primer: str, tools: list[Tool]) -> None:
        self._template, self._tools = template.loaded, tools
        self._begin(primer)

    def feed(self, text: str, is_last: bool) -> list[Event]:
        events: list[Event] = []
        for piece in _PIECE.findall(text):
            # Inside a call, a failure must come at the same character however the text was cut.
            for each in piece if self._field == "tool_calls" else [piece]:
                events += self._read(each)
        return events + self._read(None) if is_last else events

    def _begin(self, primer: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        functions = [tool.function for tool in self._tools]
        # All since the last region ended.
        self._recent = primer
        self._field: str | None = None
        self._has_prose, self._space = False, ""
        try:
            self._parser = ResponseParser(self._template, prefix=primer, tools=functions)
            list(self._events(self._parser.initial_events, primer))
        except _FAILURES:
            self._parser = ResponseParser(self._template, prefix="", tools=functions)
            self._field = None
        self._space = ""

    def _read(self, piece: str | None) -> list[Event]:
        """None ends the reply."""
        self._recent += piece or ""
        events: list[Event] = []
        try:
            found = self._parser.finalize()[1] if piece is None else self._parser.feed(piece)
            events.extend(self._events(found, piece or ""))
        except _FAILURES:
            calls = self._template.fields.get("tool_calls")
            if opening := calls and calls.open_re and calls.open_re.search(self._recent):
                events.append(Event("text", self._recent[opening.start() :]))
            self._begin("")
            self._has_prose = True
        return events

    def _events(self, found: list[Json], piece: str) -> Iterator[Event]:
        for each in found:
            if each["type"] == "region_open":
                self._field = each["field"]
            elif each["type"] == "region_chunk":
                if kind := _PROSE.get(each["field"]):
                    yield from self._prose(kind, each["text"])
            else:
                if each["field"] == "tool_calls":
                    yield from self._calls(each["value"])
                if self._template.fields[each["field"]].open_re is not None:
                    # The parser may have looked one character past the end.
                    self._recent = self._recent[-len(piece) - 1 :]
                self._field, self._has_prose, self._space = None, False, ""

    def _prose(self, kind: Prose, text: str) -> Iterator[Event]:
        """Whitespace at either end of a region is layout."""
        text = self._space + text if self._has_prose else text.lstrip()
        if said := text.rstrip():
            self._has_prose = True
            yield Event(kind, said)
        self._space = text[len(said) :]

    def _calls(self, value: Any) -> list[Event]:
        events = []
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call)
            name, arguments = function["name"], function.get("arguments", {})
            if not (self._tools and isinstance(name, str)):
                raise ValueError("this is no call")
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            events += [Event("call", name), Event("arguments", text), Event("call_end")]
        return events
