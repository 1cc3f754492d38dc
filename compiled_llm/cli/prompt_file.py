"""Reads prompts, one a line, from plain text or JSON Lines."""

import json
import logging
import re
import sys
from typing import Any, NamedTuple

from compilation.errors import suggest
from compiled_llm.requests.text_files import decode, read_text

logger = logging.getLogger(__name__)

_KEYS = {"prompt": str, "prompt_token_ids": list, "messages": list}


class PromptLine(NamedTuple):
    # Where it was given, for messages.
    location: str
    # One of _KEYS, and its value.
    record: dict[str, Any]


def read_prompts(path: str) -> list[PromptLine]:
    """A path of - is stdin."""
    name = "stdin" if path == "-" else path
    text = decode(sys.stdin.buffer.read(), name) if path == "-" else read_text(path)
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = {f"{name}:{number}": line.rstrip() for number, line in enumerate(text.split("\n"), start=1)}
    comments = [location for location, line in lines.items() if line.lstrip().startswith("#")]
    for location in comments:
        del lines[location]
    lines = {location: line for location, line in lines.items() if line}
    if not lines:
        raise ValueError(f"{name} holds no prompt")
    if name.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(
        r'\s*\{\s*"', next(iter(lines.values()))
    ):
        return _read_records(lines)
    if comments:
        logger.warning(
            "%s: skipping lines that start with # (%d in all); give such a prompt in JSON Lines",
            comments[0],
            len(comments),
        )
    return [PromptLine(location, {"prompt": line}) for location, line in lines.items()]


def _read_records(lines: dict[str, str]) -> list[PromptLine]:
    prompts: list[PromptLine] = []
    unread: dict[str, str] = {}
    for location, line in lines.items():
        record = _parse(location, line)
        keys = [key for key in _KEYS if record.get(key) is not None]
        if len(keys) != 1:
            hint = "".join(suggest(key, _KEYS) for key in record if key not in _KEYS)
            raise ValueError(f"{location}: a line needs exactly one of {', '.join(_KEYS)}{hint}")
        key, value = keys[0], record[keys[0]]
        if not isinstance(value, _KEYS[key]) or not value:
            kind = "string" if _KEYS[key] is str else "list"
            raise ValueError(f"{location}: {key} must be a {kind} that is not empty; got {value!r:.60}")
        prompts.append(PromptLine(location, {key: value}))
        for other in record.keys() - _KEYS:
            unread.setdefault(other, location)
    for key, location in sorted(unread.items()):
        logger.warning("%s: the key %r is not read; sampling is set by flags", location, key)
    return prompts


def _parse(location: str, line: str) -> dict[str, Any]:
    try:
        # As bytes, a line may start with a byte order mark, as it does where files were joined.
        record = json.loads(line.encode())
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{location}: not valid JSON at column {error.colno} ({error.msg}); write one object a line"
        ) from None
    except RecursionError:
        raise ValueError(f"{location}: the JSON is nested too deeply") from None
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError(f'{location}: each line must be an object such as {{"prompt": "..."}}')
    return record
