"""Mistral: [TOOL_CALLS]f[ARGS]{}, or in older models [TOOL_CALLS][{"name": "f", "arguments": {}}]"""

from typing import TYPE_CHECKING

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import Call, Format, Tools, as_json, read_json_arguments, read_json_call
from compiled_llm.chat.scanner import Reader, Scanner
from compiled_llm.requests.thoughts import ThoughtTags

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(Format):
    names = ("mistral",)
    sign = r"\[TOOL_CALLS\]"
    openers, tags = (_OPEN,), (_ID, _ARGUMENTS)

    def __init__(self, source: str, thoughts: ThoughtTags | None) -> None:
        super().__init__(source, thoughts)
        self._lists_calls, self._has_ids = _ARGUMENTS not in source, _ID in source
        self.between = None if self._lists_calls else ""

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        if (yield from scanner.take("[")):
            while (yield from read_json_call(scanner)) and (yield from scanner.take(",")):
                pass
            yield from scanner.take("]")
            return
        name, marker = yield from scanner.until(_ID, _ARGUMENTS, "{")
        if marker == _ID:
            yield from scanner.until(_ARGUMENTS)
        elif marker == "{":
            scanner.at -= 1
        yield from read_json_arguments(scanner, name.strip())

    def write(self, calls: list[Call]) -> str:
        if self._lists_calls:
            return _OPEN + as_json([{"name": name, "arguments": arguments} for name, arguments in calls])
        return "".join(f"{_OPEN}{name}{_ARGUMENTS}{as_json(arguments)}" for name, arguments in calls)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        if self._lists_calls:
            head = rules.literal(f'{{"name": "{name}", "arguments": ')
            return f'{head} {rules.arguments(schema)} "}}"'
        call_id = f"({rules.literal(_ID)} /[a-zA-Z0-9]{{9}}/)?" if self._has_ids else ""
        return f"{rules.literal(name)} {call_id} {rules.literal(_ARGUMENTS)} {rules.arguments(schema)}"

    def block_rule(self, rules: "Rules", call: str, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'" "? "[" {call} {more} "]"' if self._lists_calls else call
