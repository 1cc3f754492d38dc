"""Reads a batch's input line by line, and keeps its output in step with it across a kill."""

import codecs
import io
import json
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.text_files import encoding_of
from compiled_llm.server.errors import ApiError
from compiled_llm.server.limits import parse_object
from compiled_llm.server.openai.protocol import Json

# Bytes that are not text spoil only their own line, where they show as a NUL.
_AS_NUL = "compiled_llm.as_nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))
_RESULT_START = b'{"id": "batch_req_'


class Line(NamedTuple):
    number: int
    record: Json | RequestError

    @property
    def custom_id(self) -> Any:
        return self.record.get("custom_id") if isinstance(self.record, dict) else None


def open_input(path: Path) -> io.TextIOWrapper:
    try:
        file = path.open("rb")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return io.TextIOWrapper(file, encoding_of(file.peek(4096)), _AS_NUL)


def read_lines(file: io.TextIOWrapper, max_length: int) -> Iterator[Line]:
    number = 0
    while text := file.readline(max_length + 1):
        number += 1
        if len(text) > max_length and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(max_length)
            yield Line(number, RequestError(f"the line is longer than max_request_bytes, {max_length}"))
        # Files that were joined keep a byte order mark at each seam, and DOS tools end a file with Ctrl-Z.
        elif text := text.strip().strip("\ufeff\x1a").strip():
            yield Line(number, _parse(text))


def _parse(text: str) -> Json | RequestError:
    if "\0" in text:
        return RequestError("the line has bytes that are not text; save the file as UTF-8")
    try:
        return parse_object(text, "the line")
    except RequestError as error:
        return error


class Results:
    """The output file is its own journal: each result's id holds the number of the line that it answers."""

    def __init__(self, path: Path, resume: bool) -> None:
        self._path = path
        # A temporary database spills to disk, so memory does not grow with the number of lines.
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE answered (line INTEGER PRIMARY KEY, custom_id TEXT)")
        self._index.execute("CREATE TABLE seen (custom_id TEXT PRIMARY KEY, line INTEGER)")
        try:
            if path.is_file() and path.stat().st_size:
                if not resume:
                    raise ValueError(f"{path} is not empty; continue it with --resume, or remove it")
                self._recover()
            self._file = path.open("ab")
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from None

    def has(self, line: Line) -> bool:
        found = self._index.execute(
            "SELECT custom_id FROM answered WHERE line = ?", (line.number,)
        ).fetchone()
        if found and found[0] != json.dumps(line.custom_id):
            raise ValueError(
                f"{self._path} answers line {line.number} as custom_id {found[0]}, but the input has "
                f"{json.dumps(line.custom_id)} there; --resume needs the same input"
            )
        return found is not None

    def first_use(self, line: Line) -> int:
        """The number of the first line that had this one's custom_id."""
        key = json.dumps(line.custom_id)
        self._index.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, line.number))
        return self._index.execute("SELECT line FROM seen WHERE custom_id = ?", (key,)).fetchone()[0]

    def write(self, line: Line, outcome: Json | ApiError) -> None:
        record = {
            "id": f"batch_req_{line.number}",
            "custom_id": line.custom_id,
            "response": None,
            "error": None,
        }
        if isinstance(outcome, ApiError):
            record["error"] = outcome.body()["error"] | {"line": line.number}
        else:
            record["response"] = {"status_code": 200, "request_id": outcome["id"], "body": outcome}
        try:
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise ValueError(f"cannot write {self._path}: {error.strerror}; --resume continues") from None

    def close(self) -> None:
        self._index.close()
        self._file.close()

    def _recover(self) -> None:
        """Notes the lines that are answered, and removes a last result that a kill cut short."""
        with self._path.open("r+b") as file:
            end = 0
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _RESULT_START.startswith(text[: len(_RESULT_START)]):
                    break
                try:
                    record = json.loads(text)
                    row = (int(re.sub("^batch_req_", "", record["id"])), json.dumps(record["custom_id"]))
                except (ValueError, TypeError, KeyError):
                    raise ValueError(f"{self._path}:{number}: this is not a result of run-batch") from None
                self._index.execute("INSERT OR REPLACE INTO answered VALUES (?, ?)", row)
                end += len(text)
            file.truncate(end)
