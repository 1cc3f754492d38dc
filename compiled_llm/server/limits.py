"""Bounds on one request, far above real use, and the JSON reader that applies the first of them."""

import json
from typing import Any

from compiled_llm.requests.inputs import RequestError
from compiled_llm.tokenizer import HUGE_TEXT

# Such a body is not read on the event loop. It leaves room for what a chat template adds.
LARGE_BODY = HUGE_TEXT // 2
MAX_NESTING = 64
MAX_N = 128
# Prompts times n.
MAX_OUTPUTS = 2048
# Of the prompts' tokens and log-probabilities, counted for each choice that repeats them. About 500 MB.
MAX_PROMPT_ENTRIES = 2**23
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 1024
# An agent with a few MCP servers has hundreds.
MAX_TOOLS = 1024
MAX_SALT_LENGTH = 1024
# Of a schema, a grammar or all the tools, written as JSON.
MAX_SCHEMA_LENGTH = 256 * 1024


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    too_deep = RequestError(f"{what} is nested more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object; got {value!r:.80}")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            return value
    raise too_deep


def check_schema_length(param: str, value: Any) -> None:
    if (length := len(json.dumps(value))) > MAX_SCHEMA_LENGTH:
        raise RequestError(f"{param} takes {length} characters; the limit is {MAX_SCHEMA_LENGTH}", param)
