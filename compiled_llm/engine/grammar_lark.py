"""Writes each form of structured output as Lark, which is what llguidance compiles."""

import json
from typing import Any

from llguidance import LLMatcher

from compiled_llm.engine.grammar_gbnf import gbnf_as_lark, is_gbnf
from compiled_llm.engine.grammar_schema import respelled
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import StructuredOutputsParams

ANY_TEXT = "/(?s:.*)/"
MAX_SCHEMA_DEPTH = 120
# In characters. Each value of a schema or a list counts as one more.
MAX_LENGTH = 1 << 20
# With free whitespace, a small model may write nothing else until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def as_lark(params: StructuredOutputsParams) -> str:
    _check_size(params.regex or params.choice or params.grammar)
    if (schema := params.json_schema()) is not None:
        return f"start: {json_rule(schema)}"
    if params.regex is not None:
        return json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"][0]["lark_grammar"]
    if params.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, params.choice))}"
    assert params.grammar is not None
    return gbnf_as_lark(params.grammar) if is_gbnf(params.grammar) else params.grammar


def json_rule(schema: dict[str, Any]) -> str:
    """Lark for the JSON values that a schema allows."""
    _check_size(schema)
    return "%json " + json.dumps({"x-guidance": _JSON_STYLE} | respelled(schema))


def lenient(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema, marked so that a keyword which cannot be enforced is skipped instead of refused."""
    return schema | {"x-guidance": _JSON_STYLE | {"lenient": True, "coerce_one_of": True}}


def _check_size(value: Any) -> None:
    """A small Python object may be vast when it is written out, as it can hold the same part many times."""
    level, length = [value], 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        below: list[Any] = []
        for each in level:
            if isinstance(each, str | dict | list | tuple):
                length += len(each)
                if length > MAX_LENGTH:
                    raise RequestError(f"structured_outputs is longer than {MAX_LENGTH} characters")
                if not isinstance(each, str):
                    below += [*each, *each.values()] if isinstance(each, dict) else each
        if not (level := below):
            return
    raise RequestError(
        f"structured_outputs is nested more than {MAX_SCHEMA_DEPTH} levels deep, or contains itself; use $ref"
    )
