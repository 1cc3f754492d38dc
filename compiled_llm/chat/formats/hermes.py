"""Hermes, Qwen 2.5 and Qwen 3: <tool_call>{"name": "f", "arguments": {}}</tool_call>"""

from typing import TYPE_CHECKING

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import Call, Format, Tools, as_json, read_json_call
from compiled_llm.chat.scanner import Reader, Scanner

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Format):
    names = ("hermes",)
    sign = _OPEN
    openers, tags = (_OPEN,), (_CLOSE,)

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        # SmolLM2 puts a list between the tags.
        is_list = yield from scanner.take("[")
        while (yield from read_json_call(scanner)) and is_list and (yield from scanner.take(",")):
            pass
        # Small models close one brace too many.
        while (yield from scanner.take("}", "]")):
            pass
        yield from scanner.take(_CLOSE)

    def read_untagged(self, scanner: Scanner, tools: Tools, is_held: bool) -> Reader[None]:
        """Small models leave out the first tag. A grammar would not have held such a call."""
        if not is_held and (yield from read_json_call(scanner, only=tools)):
            yield from scanner.take(_CLOSE)

    def write(self, calls: list[Call]) -> str:
        objects = (as_json({"name": name, "arguments": arguments}) for name, arguments in calls)
        return "\n".join(f"{_OPEN}\n{each}\n{_CLOSE}" for each in objects)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        head = rules.literal(f'\n{{"name": "{name}", "arguments": ')
        end = rules.literal("}\n" + _CLOSE)
        return f"{head} {rules.arguments(schema)} {end}"
