"""Gemma 4: <|tool_call>call:f{a:<|"|>text<|"|>,b:1}<tool_call|>"""

import re
from typing import TYPE_CHECKING, Any

from compiled_llm.chat.conversation import JSON_STRING, Json
from compiled_llm.chat.formats.base import NAME, Call, Format, Tools, as_json, from_json
from compiled_llm.chat.formats.parameters import json_alternative, listed_parameters, parameter_of
from compiled_llm.chat.scanner import Reader, Scanner

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_OPEN, _QUOTE, _CLOSE = "<|tool_call>", '<|"|>', "<tool_call|>"
# A string in Gemma's quotes, one in JSON's, or a bare key.
_NOT_JSON = re.compile(r'(?s)<\|"\|>(.*?)<\|"\|>|' + JSON_STRING + r'|(?<=[{,])([^,:{}\[\]"<]++)(?=:)')


class Gemma(Format):
    names = ("gemma4",)
    sign = re.escape(_OPEN)
    openers, tags, stop_tags = (_OPEN,), (_QUOTE, _CLOSE), ("<|tool_response>",)
    between = ""

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        if not (yield from scanner.take("call:")):
            return
        name, marker = yield from scanner.until("{")
        if marker is None or not NAME.fullmatch(name := name.strip()):
            return
        scanner.begin_call(name)
        start = scanner.at - 1
        while (marker := (yield from scanner.until(_QUOTE, _CLOSE))[1]) == _QUOTE:
            yield from scanner.until(_QUOTE)
        text = _NOT_JSON.sub(_quoted, scanner.text[start : scanner.at - len(marker or "")])
        arguments = from_json(text)
        scanner.add_arguments(text.replace(_QUOTE, '"') if arguments is None else as_json(arguments))
        scanner.end_call(arguments is not None)

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{_OPEN}call:{name}{_written(arguments)}{_CLOSE}" for name, arguments in calls)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        keys = listed_parameters(schema)
        arguments = _any_object(rules) if keys is None else _listed_object(rules, schema, keys)
        return f"{rules.literal(f'call:{name}')} {arguments} {rules.literal(_CLOSE)}"


def _quoted(match: re.Match[str]) -> str:
    return as_json(match[1]) if match[1] is not None else as_json(match[2].strip()) if match[2] else match[0]


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else as_json(value)


def _any_object(rules: "Rules") -> str:
    value = rules.new_name()
    pair = rf"/[\w$.-]+:/ {value}"
    members = f'"{{" ({pair} ("," {pair})*)? "}}"'
    scalar = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/"
    text = f"{rules.literal(_QUOTE)} {rules.up_to(_QUOTE)}"
    rules.define(f'{value}: {text} | {scalar} | "[" ({value} ("," {value})*)? "]" | {members}')
    return members


def _listed_object(rules: "Rules", schema: Json | None, keys: dict[str, bool]) -> str:
    """The model is used to sorted keys. Values inside an argument are held as plain JSON."""
    # Lark for the remaining arguments: if none has come before them, and if one has.
    first = rest = '""'
    for key in sorted(keys, key=str.lower, reverse=True):
        parameter = parameter_of(schema, key)
        values = [rules.literal(_QUOTE + word + _QUOTE) for word in parameter.words]
        values += [f"{rules.literal(_QUOTE)} {rules.up_to(_QUOTE)}"] if parameter.takes_text else []
        values += json_alternative(rules, parameter, schema)
        onwards = rules.add(f"{rules.literal(key + ':')} ({' | '.join(values)}) {rest}")
        first = onwards if keys[key] else rules.add(f"{onwards} | {first}")
        rest = rules.add(f'"," {onwards}' + ("" if keys[key] else f" | {rest}"))
    return f'"{{" {first} "}}"'
