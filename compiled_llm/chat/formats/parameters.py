"""For formats that write each argument by itself, and strings without JSON's quotes."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from compiled_llm.chat.conversation import Json, Tool
from compiled_llm.chat.formats.base import as_json, from_json
from compiled_llm.chat.scanner import Reader, Scanner
from compiled_llm.engine.grammar_schema import FREE_FORMATS
from compiled_llm.requests.inputs import RequestError

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_SHARED = ("$defs", "definitions", "x-guidance")
_OF_AN_OBJECT = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$schema",
    "$id",
    *_SHARED,
    *_NOTES,
}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
# Templates write these with Python's spelling.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_BRANCHES = 256


class Parameter(NamedTuple):
    """The values that an argument may take, by how they are written."""

    # Whether any text will do. Else only `words` are written bare, and other strings keep their quotes.
    takes_text: bool
    words: list[str]
    # The schemas of what is written as JSON.
    others: list[Json]

    def read(self, text: str) -> Any:
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), text)
        if text in self.words or value is text:
            return text
        kind = _TYPE_NAMES.get(type(value), "null")
        types = [other.get("type", kind) for other in self.others]
        if kind in types or (kind == "integer" and "number" in types):
            return value
        return text if self.takes_text or self.words or "string" in types else value


def parameter_of(root: Json | None, name: str) -> Parameter:
    """The schema need not be valid, as only a grammar checks it."""
    properties = _resolved(root, root).get("properties")
    takes_text, words = False, []
    others: list[Json] = []
    for branch in _branches(properties.get(name) if isinstance(properties, dict) else {}, root):
        keys = branch.keys() - _NOTES - ({"format"} if branch.get("format") in FREE_FORMATS else set())
        values = branch.get("enum", [branch.get("const")])
        if not keys or (keys == {"type"} and branch["type"] == "string"):
            takes_text = True
            others += [] if keys else [{}]
        elif keys <= {"type", "enum", "const"} and _are_words(values):
            words += values
        else:
            others.append(branch)
    return Parameter(takes_text, words, others)


def listed_parameters(schema: Json | None) -> dict[str, bool] | None:
    """Whether each is required. None if the arguments may have any names."""
    if schema is None:
        return None
    own = _resolved(schema, schema)
    if (unknown := own.keys() - _OF_AN_OBJECT) and "x-guidance" not in schema:
        raise RequestError(
            f"this model's format cannot hold a tool's arguments to {min(unknown)!r:.80}", "tools"
        )
    properties, required = own.get("properties", {}), own.get("required", [])
    if not (isinstance(properties, dict) and (required == [] or _are_words(required))):
        raise RequestError("a tool's properties must be an object, and required a list of names", "tools")
    if not (properties or required or own.get("additionalProperties") is False):
        return None
    return dict.fromkeys(properties, False) | dict.fromkeys(required, True)


def json_alternative(rules: "Rules", parameter: Parameter, root: Json | None) -> list[str]:
    """Lark for the values that are written as JSON, if there are any."""
    if not parameter.others:
        return []
    schema, root = {"anyOf": parameter.others}, root or {}
    shared = _SHARED if '"$ref"' in json.dumps(schema) else ("x-guidance",)
    text = json.dumps(schema | {key: root[key] for key in shared if key in root})
    if '"$ref": "#"' in text:
        raise RequestError("this model's format cannot follow a $ref to all of a tool's arguments", "tools")
    return [rules.json(json.loads(text))]


def value_rule(rules: "Rules", root: Json | None, name: str, layout: str, close: str) -> str:
    """Lark for an argument's value, through the tag that closes it. `layout` comes before that tag."""
    parameter = parameter_of(root, name)
    if parameter.takes_text:
        return rules.up_to(close)
    words = [rules.literal(word + layout + close) for word in parameter.words]
    others = [f"{each} {rules.literal(layout + close)}" for each in json_alternative(rules, parameter, root)]
    return rules.add(" | ".join(words + others))


def read_value(scanner: Scanner, tool: Tool | None, name: str, *closes: str) -> Reader[bool]:
    """Adds one argument's name and value to the call's JSON. False if the reply ends inside it."""
    parameter = parameter_of(tool and tool.parameters, name)
    scanner.add_arguments(f"{as_json(name)}: ")
    if parameter.takes_text and not parameter.others:
        scanner.add_arguments('"')
        _, close = yield from scanner.until(
            *closes, each=lambda text: scanner.add_arguments(as_json(text)[1:-1])
        )
        scanner.add_arguments('"' if close else "")
    else:
        text, close = yield from scanner.until(*closes)
        scanner.add_arguments(as_json(parameter.read(text)) if close else "")
    return close is not None


def as_bare(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _are_words(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(each, str) for each in values)


def _resolved(schema: Any, root: Json | None) -> Json:
    """What a schema that only refers to a definition stands for."""
    if not isinstance(schema, dict):
        return {}
    if schema.keys() - _NOTES - set(_SHARED) == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", group, name] if isinstance(definitions := (root or {}).get(group), dict):
                return found if isinstance(found := definitions.get(name), dict) else schema
    return schema


def _branches(schema: Any, root: Json | None) -> Iterator[Json]:
    """The alternatives of a union. One that refers to itself is unfolded only so far."""
    pending = [schema]
    for each in pending:
        own = _resolved(each, root)
        if len(pending) > _MAX_BRANCHES:
            yield own
        elif own.keys() - _NOTES == {"anyOf"} and isinstance(own["anyOf"], list) and own["anyOf"]:
            pending += own["anyOf"]
        elif isinstance(own.get("type"), list) and own["type"] and "enum" not in own:
            pending += [own | {"type": kind} for kind in own["type"]]
        else:
            yield own
