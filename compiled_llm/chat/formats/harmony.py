"""gpt-oss: a reply is several messages, whose headers say if they are thoughts, calls or the answer."""

import re
from typing import TYPE_CHECKING

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import Call, Format, Tools, as_json, read_json_arguments
from compiled_llm.chat.scanner import Reader, Scanner
from compiled_llm.engine.reading import Reading
from compiled_llm.requests.thoughts import Stage

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules
    from compiled_llm.engine.grammar import GrammarCompiler

_START, _CHANNEL, _MESSAGE, _END, _CALL = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"
_ENDS = (_END, _CALL, "<|return|>")
_NEXT, _FINAL, _TO = f"{_START}assistant", f"{_CHANNEL}final{_MESSAGE}", "to=functions."
_RECIPIENT = re.compile(re.escape(_TO) + r"([\w.:-]+)")


class Harmony(Format):
    names = ("openai",)
    sign = r"(?s)<\|channel\|>.*<\|message\|>"
    openers, tags = (_CHANNEL,), (_START, _MESSAGE, "<|constrain|>", *_ENDS)
    stop_tags = (_CALL,)

    def read(self, scanner: Scanner, tools: Tools, is_held: bool) -> Reader[None]:
        scanner.stage = "optional"
        while (yield from scanner.sees(_START, _CHANNEL, "to=")):
            header, marker = yield from scanner.until(_MESSAGE)
            if marker is None:
                return
            recipient = _RECIPIENT.search(header) if tools else None
            is_thought = recipient is None and f"{_CHANNEL}analysis" in header
            scanner.stage = "open" if is_thought else None
            if recipient and (yield from read_json_arguments(scanner, recipient[1])):
                yield from scanner.until(*_ENDS)
            else:
                yield from scanner.prose("thought" if is_thought else "text", *_ENDS)
            scanner.stage = "optional"
        scanner.stage = None
        yield from scanner.prose("text", *_ENDS)

    def write(self, calls: list[Call]) -> str:
        return _NEXT.join(_header(name) + as_json(arguments) + _CALL for name, arguments in calls)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        return f"{rules.literal(_header(name))} {rules.arguments(schema)}"

    def forced_rule(self, rules: "Rules", call: str, several: bool) -> str:
        """A call ends the reply."""
        return call

    def auto_rule(self, rules: "Rules", call: str, several: bool) -> str:
        remark = (
            f"{rules.literal(f'{_CHANNEL}commentary{_MESSAGE}')} {rules.up_to(_END)} {rules.literal(_NEXT)}"
        )
        return f"({remark})? ({call} | {self.answer_rule(rules, rules.any_text)})"

    def answer_rule(self, rules: "Rules", answer: str) -> str:
        return f"{rules.literal(_FINAL)} {answer}"

    def frame(self, grammars: "GrammarCompiler", stage: Stage, has_calls: bool) -> str | None:
        if stage is None:
            return None
        thoughts = f"thoughts {grammars.literal(_NEXT)}"
        if stage == "optional":
            thoughts = f"({grammars.literal(f'{_CHANNEL}analysis{_MESSAGE}')} {thoughts})?"
        header = "" if has_calls else grammars.literal(_FINAL)
        return f"start: {thoughts} {header} @answer\n{grammars.text_up_to('thoughts', _END)}"

    def markers(self, has_calls: bool) -> tuple[str, ...]:
        return (*self.openers, *self.tags)

    def reading(self, stage: Stage) -> Reading:
        return Reading(thoughts_close=(_FINAL, f"json{_MESSAGE}") if stage else ())

    def primer(self, turn: str, content: str) -> str:
        return turn[turn.rindex(_NEXT) + len(_NEXT) :] if _NEXT in turn else content

    def adapt(self, messages: list[Json]) -> list[Json]:
        return list(map(_with_thinking, messages))


def _header(name: str) -> str:
    return f"{_CHANNEL}commentary {_TO}{name} <|constrain|>json{_MESSAGE}"


def _with_thinking(message: Json) -> Json:
    """The template has one place for both the thoughts and the text before a call."""
    if not (thoughts := message.get("reasoning")):
        return message
    if not (message.get("tool_calls") and message["content"]):
        return message | {"thinking": thoughts}
    return message | {"thinking": f"{thoughts}\n{message['content']}", "content": ""}
