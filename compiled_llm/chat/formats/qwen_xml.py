"""Qwen3-Coder and Qwen 3.5: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>"""

from typing import TYPE_CHECKING

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import NAME, Call, Format, Tools
from compiled_llm.chat.formats.parameters import as_bare, listed_parameters, read_value, value_rule
from compiled_llm.chat.scanner import Reader, Scanner

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_OPEN, _FUNCTION, _KEY = "<tool_call>", "<function=", "<parameter="
_END_VALUE, _END_FUNCTION, _CLOSE = "</parameter>", "</function>", "</tool_call>"


class QwenXml(Format):
    names = ("qwen3_coder", "qwen3_xml")
    sign = f"(?s){_FUNCTION}.*{_KEY}"
    # The models often leave the outer tag out.
    openers, tags = (_OPEN, _FUNCTION), (_CLOSE, _END_VALUE, _END_FUNCTION)

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        if opener == _OPEN and not (yield from scanner.take(_FUNCTION)):
            return
        name, marker = yield from scanner.until(">", "\n")
        if marker != ">" or not NAME.fullmatch(name):
            return
        scanner.begin_call(name)
        scanner.add_arguments("{")
        comma = ""
        while (marker := (yield from scanner.until(_KEY, _END_FUNCTION, _CLOSE))[1]) == _KEY:
            key, _ = yield from scanner.until(">")
            # One newline on each side of a value is layout. Any more whitespace is the value's.
            yield from scanner.take("\n", after_space=False)
            scanner.add_arguments(comma)
            yield from read_value(scanner, tools.get(name), key, f"\n{_END_VALUE}", _END_VALUE)
            comma = ", "
        scanner.add_arguments("}" if marker else "")
        scanner.end_call(marker is not None)
        yield from scanner.take(_CLOSE)

    def write(self, calls: list[Call]) -> str:
        def one(name: str, arguments: Json) -> str:
            pairs = "".join(
                f"{_KEY}{key}>\n{as_bare(value)}\n{_END_VALUE}\n" for key, value in arguments.items()
            )
            return f"{_OPEN}\n{_FUNCTION}{name}>\n{pairs}{_END_FUNCTION}\n{_CLOSE}"

        return "\n".join(one(*call) for call in calls)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        terms = [rules.literal(f"\n{_FUNCTION}{name}>")]
        if (keys := listed_parameters(schema)) is None:
            terms.append(rf"(/\n{_KEY}[^>\n]+>\n/ {rules.up_to(_END_VALUE)})*")
        for key, is_required in (keys or {}).items():
            head, value = rules.literal(f"\n{_KEY}{key}>\n"), value_rule(rules, schema, key, "\n", _END_VALUE)
            terms.append(f"({head} {value}){'' if is_required else '?'}")
        return " ".join([*terms, rules.literal(f"\n{_END_FUNCTION}\n{_CLOSE}")])
