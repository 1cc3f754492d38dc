"""Reads a batch's requests line by line."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compiled_llm.chat.conversation import Json
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server.limits import parse_object


class Line(NamedTuple):
    number: int
    record: Json | RequestError

    @property
    def custom_id(self) -> Any:
        return self.record.get("custom_id") if isinstance(self.record, dict) else None

    @property
    def request_hash(self) -> str:
        """The same however the JSON is written. Results keep it, so its definition must never change."""
        record = self.record if isinstance(self.record, dict) else {}
        request = json.dumps([record.get("method", "POST"), record.get("url"), record.get("body")])
        canonical = json.dumps(json.loads(request, parse_float=_number), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def open_input(path: Path) -> io.TextIOWrapper:
    try:
        file = path.open("rb")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    # A byte that is not text becomes an escape that JSON forbids, and so spoils only its own line.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "backslashreplace")


def read_lines(file: io.TextIOWrapper, max_length: int) -> Iterator[Line]:
    number = 0
    while text := file.readline(max_length + 1):
        number += 1
        if len(text) > max_length and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(max_length)
            yield Line(number, RequestError(f"the line is longer than max_request_bytes, {max_length}"))
        elif text := text.strip():
            yield Line(number, _parse(text))


def _parse(text: str) -> Json | RequestError:
    try:
        # As bytes, a line may start with a byte order mark, as it does where files were joined.
        return parse_object(text.encode(), "the line")
    except RequestError as error:
        return RequestError(f"{error}; save the file as UTF-8") if r"\x" in text else error


def _number(text: str) -> int | float:
    """Tools such as jq write 1.0 as 1."""
    return int(value) if (value := float(text)).is_integer() else value
