"""What a chat template shows and what it refuses, as found by rendering small conversations."""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from compiled_llm.chat.conversation import Json, call_message
from compiled_llm.chat.formats.base import as_json

_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A probe."}}},
    },
}


def _says(role: str, content: str) -> Json:
    return {"role": role, "content": content}


_QUESTION, _ANSWER = _says("user", "probe_question"), _says("assistant", "probe_answer")


class CallStyle(NamedTuple):
    """What a template needs of a call in order to render it."""

    # As Mistral's, which must be nine letters or digits.
    short_ids: bool = False
    arguments_as_text: bool = False
    no_text: bool = False


class Habits:
    """`render` takes messages and tools, and gives None if the template refuses them."""

    def __init__(self, source: str, render: Callable[[list[Json], list[Json] | None], str | None]) -> None:
        self._source, self._render = source, render

    @cached_property
    def shows_tools(self) -> bool:
        text = self._render([_QUESTION], [_TOOL])
        return "tools" in self._source if text is None else "probe_tool" in text

    @cached_property
    def call_style(self) -> CallStyle:
        styles = itertools.starmap(CallStyle, itertools.product((False, True), repeat=3))
        return next(
            (each for each in styles if self._render(_loop(each, 1), [_TOOL]) is not None), CallStyle()
        )

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_of_loop("probe_argument_0", 1, "tool_calls" in self._source)

    @cached_property
    def shows_results(self) -> bool:
        return self._shows_of_loop("probe_result_0", 1, "tool_calls" in self._source)

    @cached_property
    def shows_several_calls(self) -> bool:
        return self._shows_of_loop("probe_argument_1", 2, False)

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([_says("system", "probe_mark"), _QUESTION])

    @cached_property
    def shows_later_system(self) -> bool:
        return self._shows([_QUESTION, _ANSWER, _says("system", "probe_mark"), _QUESTION])

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._shows([_QUESTION, _says("user", "probe_mark")])

    def _shows(self, messages: list[Json]) -> bool:
        """A template that cannot render even a question needs more than a probe has, and is left alone."""
        plain = self._render([_QUESTION], None) or ""
        return "probe_question" not in plain or "probe_mark" in (self._render(messages, None) or "")

    def _shows_of_loop(self, mark: str, num_calls: int, if_refused: bool) -> bool:
        text = self._render(_loop(self.call_style, num_calls), [_TOOL])
        return if_refused if text is None else mark in text


def _loop(style: CallStyle, num_calls: int) -> list[Json]:
    calls, results = [], []
    for index in range(num_calls):
        call_id, arguments = (
            f"{'probeId0' if style.short_ids else 'call_probe_'}{index}",
            {"a": f"probe_argument_{index}"},
        )
        calls.append(
            call_message(call_id, "probe_tool", as_json(arguments) if style.arguments_as_text else arguments)
        )
        results.append(
            _says("tool", f"probe_result_{index}") | {"tool_call_id": call_id, "name": "probe_tool"}
        )
    return [
        _QUESTION,
        _says("assistant", "" if style.no_text else "probe_text") | {"tool_calls": calls},
        *results,
    ]
