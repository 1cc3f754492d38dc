"""DeepSeek: a block of calls, each a name and JSON. V3 and R1 fence the JSON, and V3.1 does not."""

from typing import TYPE_CHECKING, ClassVar

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import Call, Format, Tools, as_json, read_json_arguments
from compiled_llm.chat.scanner import Reader, Scanner

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_OPEN_ALL, _OPEN, _SEPARATOR, _CLOSE, _CLOSE_ALL = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


class DeepSeekV31(Format):
    names: ClassVar[tuple[str, ...]] = ("deepseek_v31",)
    sign = _OPEN_ALL
    openers, tags = (_OPEN_ALL,), (_OPEN, _SEPARATOR, _CLOSE, _CLOSE_ALL)
    between = None
    # What stands before a call's arguments, after them, and between two calls.
    _head, _tail, _joint = f"{_OPEN}%s{_SEPARATOR}", _CLOSE, ""

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        while (yield from scanner.take(_OPEN)):
            name, _ = yield from scanner.until(_SEPARATOR)
            if name == "function" and not (yield from scanner.sees("{")):
                name, _ = yield from scanner.until("\n")
                yield from scanner.take("```json")
            if not (yield from read_json_arguments(scanner, name.strip())):
                return
            yield from scanner.until(_CLOSE)
        yield from scanner.take(_CLOSE_ALL)

    def write(self, calls: list[Call]) -> str:
        written = (self._head % name + as_json(arguments) + self._tail for name, arguments in calls)
        return _OPEN_ALL + self._joint.join(written) + _CLOSE_ALL

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        return f"{rules.literal(self._head % name)} {rules.arguments(schema)} {rules.literal(self._tail)}"

    def block_rule(self, rules: "Rules", call: str, several: bool) -> str:
        more = f"({rules.literal(self._joint)} {call})*" if several else ""
        return f"{call} {more} {rules.literal(_CLOSE_ALL)}"


class DeepSeekV3(DeepSeekV31):
    names = ("deepseek_v3",)
    sign = f"(?s){_OPEN_ALL}.*```json"
    _head, _tail, _joint = f"{_OPEN}function{_SEPARATOR}%s\n```json\n", f"\n```{_CLOSE}", "\n"
