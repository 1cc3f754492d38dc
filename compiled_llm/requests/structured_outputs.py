"""The form that a request's output must take."""

import dataclasses
import json
import reprlib
from typing import Any, Literal, Self

from compilation.errors import suggest
from compiled_llm.requests.inputs import RequestError

_FORMS = ("json", "json_object", "regex", "choice", "grammar")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Takes exactly one of the first five fields. They are described in docs/serving.md."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    # Free text in <think> tags comes first: if the model so chooses, or because the prompt has opened them.
    reasoning: Literal["optional", "open"] | None = None

    def __new__(cls, **values: Any) -> Self:
        _check_names(values, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        given = [name for name in _FORMS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            got = ", ".join(given) or "none"
            raise RequestError(f"structured_outputs takes exactly one of {', '.join(_FORMS)}; got {got}")
        choice = self.choice
        lists_strings = isinstance(choice, list | tuple) and all(isinstance(each, str) for each in choice)
        for name, is_valid, expected in (
            ("json", isinstance(self.json, dict | str), "a JSON schema, as a dict or as text"),
            ("json_object", isinstance(self.json_object, bool), "true or false"),
            ("regex", isinstance(self.regex, str), "a string"),
            ("choice", lists_strings and choice, "a non-empty list of strings"),
            ("grammar", isinstance(self.grammar, str), "a string"),
            ("reasoning", self.reasoning in ("optional", "open"), "'optional' or 'open'"),
        ):
            if (value := getattr(self, name)) is not None and not is_valid:
                raise RequestError(f"structured_outputs.{name} must be {expected}; got {_short(value)}")

    def json_schema(self) -> dict[str, Any] | None:
        """None if the form is not JSON."""
        if not isinstance(self.json, str):
            return {"type": "object"} if self.json_object else self.json
        try:
            schema = json.loads(self.json)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"structured_outputs.json is not valid JSON: {error}") from None
        if not isinstance(schema, dict):
            raise RequestError(f"structured_outputs.json must be a JSON object; got {_short(schema)}")
        return schema


@dataclasses.dataclass(frozen=True, kw_only=True)
class Framed(StructuredOutputsParams):
    """A form inside a chat reply, whose format says what may stand around it."""

    # Lark, in which @answer stands for the form. None if nothing else is allowed.
    frame: str | None = None


def framed(form: StructuredOutputsParams, frame: str | None) -> Framed:
    values: dict[str, Any] = {**vars(form), "frame": frame}
    return Framed(**values)


def as_structured_outputs(value: Any) -> StructuredOutputsParams:
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, dict):
        raise RequestError(
            f"structured_outputs must be a StructuredOutputsParams or a dict; got {_short(value)}"
        )
    _check_names(value, StructuredOutputsParams)
    return StructuredOutputsParams(**value)


def _short(value: Any) -> str:
    """The whole repr of a nested value may never end."""
    return reprlib.repr(value)[:80]


def _check_names(values: dict[Any, Any], kind: type[StructuredOutputsParams]) -> None:
    known = kind.__dataclass_fields__
    for name in values:
        if name not in known:
            raise RequestError(f"structured_outputs has no key {name!r:.80}{suggest(str(name)[:80], known)}")
