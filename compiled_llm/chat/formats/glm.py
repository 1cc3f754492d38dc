"""GLM 4.5 and later: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"""

from typing import TYPE_CHECKING

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import NAME, Call, Format, Tools
from compiled_llm.chat.formats.parameters import as_bare, listed_parameters, read_value, value_rule
from compiled_llm.chat.scanner import Reader, Scanner

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_OPEN, _KEY, _VALUE = "<tool_call>", "<arg_key>", "<arg_value>"
_CLOSE, _END_KEY, _END_VALUE = "</tool_call>", "</arg_key>", "</arg_value>"
# GLM 4.5 puts each tag on a line, and 4.7 does not.
_LAYOUT = r'"\n"?'


class Glm(Format):
    names = ("glm45", "glm47")
    sign = _KEY
    openers, tags = (_OPEN,), (_KEY, _END_KEY, _VALUE, _END_VALUE, _CLOSE)
    stop_tags = ("<|observation|>",)

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        name, marker = yield from scanner.until(_KEY, _CLOSE)
        if marker is None or not NAME.fullmatch(name := name.strip()):
            return
        scanner.begin_call(name)
        scanner.add_arguments("{")
        comma = ""
        while marker == _KEY:
            key, _ = yield from scanner.until(_END_KEY)
            yield from scanner.take(_VALUE)
            scanner.add_arguments(comma)
            yield from read_value(scanner, tools.get(name), key.strip(), _END_VALUE)
            _, marker = yield from scanner.until(_KEY, _CLOSE)
            comma = ", "
        scanner.add_arguments("}" if marker else "")
        scanner.end_call(marker is not None)

    def write(self, calls: list[Call]) -> str:
        def one(name: str, arguments: Json) -> str:
            pairs = (
                f"{_KEY}{key}{_END_KEY}\n{_VALUE}{as_bare(each)}{_END_VALUE}"
                for key, each in arguments.items()
            )
            return "\n".join([_OPEN + name, *pairs, _CLOSE])

        return "\n".join(one(*call) for call in calls)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        def pair(key: str, value: str) -> str:
            return f"({key} {_LAYOUT} {rules.literal(_VALUE)} {value} {_LAYOUT})"

        terms = [rules.literal(name), _LAYOUT]
        if (keys := listed_parameters(schema)) is None:
            terms.append(
                pair(f"{rules.literal(_KEY)} {rules.up_to(_END_KEY)}", rules.up_to(_END_VALUE)) + "*"
            )
        for key, is_required in (keys or {}).items():
            value = value_rule(rules, schema, key, "", _END_VALUE)
            terms.append(pair(rules.literal(_KEY + key + _END_KEY), value) + ("" if is_required else "?"))
        return " ".join([*terms, rules.literal(_CLOSE)])

    def forced_rule(self, rules: "Rules", call: str, several: bool) -> str:
        block = f"{rules.literal(_OPEN)} {call}"
        return f"{block} ({_LAYOUT} {block})*" if several else block
