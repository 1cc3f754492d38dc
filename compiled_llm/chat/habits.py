"""What a chat template shows and what it refuses, as found by rendering small conversations."""

import itertools
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from compiled_llm.chat.conversation import Json, call_message
from compiled_llm.chat.formats.base import as_json

logger = logging.getLogger(__name__)

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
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
    """`render` takes messages, tools and variables, and gives None if the template refuses them."""

    def __init__(self, source: str, render: Callable[..., str | None]) -> None:
        self._source, self._render = source, render
        self._efforts: dict[str, str] = {}

    def nearest_effort(self, effort: Any) -> Any:
        """Agents send their default effort unasked, and a template may refuse all but its own few."""
        if effort not in _EFFORTS or "reasoning_effort" not in self._source:
            return effort
        if effort not in self._efforts:
            wanted = _EFFORTS.index(effort)
            # Of two that are equally near, the higher comes first.
            nearest = sorted(_EFFORTS, key=lambda each: abs(_EFFORTS.index(each) - wanted - 0.25))
            # The first only switches thinking off, so it stands in for no other.
            others = (each for each in nearest if each == effort or each != "none")
            taken = (
                each for each in others if self._render([_QUESTION], None, reasoning_effort=each) is not None
            )
            self._efforts[effort] = next(taken, effort)
            if self._efforts[effort] != effort:
                logger.warning(
                    "The chat template refuses the effort %s, and gets %s.", effort, self._efforts[effort]
                )
        return self._efforts[effort]

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack its description and its parameters."""
        bare = {"type": "function", "function": {"name": "probe_tool"}}
        return self._render([_QUESTION], [bare]) is not None or self._render([_QUESTION], [_TOOL]) is None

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
        return self._shows(_loop(self.call_style, 1), ["probe_argument_0"], [_TOOL])

    @cached_property
    def shows_results(self) -> bool:
        return self._shows(_loop(self.call_style, 1), ["probe_result_0"], [_TOOL])

    @cached_property
    def shows_several_calls(self) -> bool:
        return self._shows(_loop(self.call_style, 2), ["probe_argument_0", "probe_argument_1"], [_TOOL])

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([_says("system", "probe_mark"), _QUESTION], ["probe_mark"])

    @cached_property
    def shows_several_systems(self) -> bool:
        marks = ["probe_first", "probe_second", "probe_later"]
        first, second, later = (_says("system", mark) for mark in marks)
        leading = self._shows([first, second, _QUESTION], marks[:2])
        return leading and self._shows([first, _QUESTION, _ANSWER, later, _QUESTION], marks[::2])

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._shows([_QUESTION, _says("user", "probe_mark")], ["probe_question", "probe_mark"])

    def _shows(self, messages: list[Json], marks: list[str], tools: list[Json] | None = None) -> bool:
        """A template that cannot show even a question needs more than a probe has, and is left alone."""
        if "probe_question" not in (self._render([_QUESTION], None) or ""):
            return True
        text = self._render(messages, tools) or ""
        return all(mark in text for mark in marks)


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
