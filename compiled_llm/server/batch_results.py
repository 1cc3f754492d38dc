"""A batch's output file, which is also the journal that --resume reads."""

import contextlib
import fcntl
import hashlib
import io
import json
import logging
import re
import sqlite3
from pathlib import Path

from compiled_llm.chat.conversation import Json
from compiled_llm.server.batch_files import Line
from compiled_llm.server.errors import ApiError
from compiled_llm.server.large_json import encode

logger = logging.getLogger(__name__)

_RESULT_START = '{"id": "batch_req_'
_ANSWER_END = re.compile(r'"error": null\s*[,}]')
_TABLES = """
    CREATE TABLE answered (line INTEGER, custom_id TEXT, request_hash TEXT, asked INTEGER DEFAULT 0);
    CREATE INDEX by_line ON answered (line);
    CREATE TABLE seen (custom_id TEXT PRIMARY KEY, line INTEGER);
"""


class Results:
    """Each result holds the number of the line that it answers, and a hash of that line's request."""

    def __init__(self, path: Path, resume: bool) -> None:
        self._path, self._encoding = path, "utf-8"
        with contextlib.ExitStack() as stack:
            # A temporary database spills to disk, so memory does not grow with the number of lines.
            self._index = stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._index.executescript(_TABLES)
            try:
                self._file = stack.enter_context(path.open("ab", buffering=0))
                if path.is_file():
                    self._lock()
                    if resume:
                        self._recover()
                    elif path.stat().st_size:
                        raise ValueError(f"{path} is not empty; continue it with --resume, or remove it")
            except OSError as error:
                raise ValueError(f"cannot write {path}: {error.strerror}") from None
            self.close = stack.pop_all().close

    def has(self, line: Line) -> bool:
        """Raises if the result that it has is that of another request."""
        query = "SELECT custom_id, request_hash FROM answered WHERE line = ?"
        found = self._index.execute(query, (line.number,)).fetchall()
        for custom_id, request_hash in found:
            if custom_id != json.dumps(line.custom_id):
                difference = f"the input has {json.dumps(line.custom_id)} there"
            elif request_hash not in (None, line.request_hash):
                difference = "that request has changed since"
            else:
                continue
            raise ValueError(
                f"{self._path} answers line {line.number} as custom_id {custom_id}, but {difference}; "
                f"--resume needs the same input. To run the line again, delete batch_req_{line.number} "
                "from the results; to run them all, name another output"
            )
        self._index.execute("UPDATE answered SET asked = 1 WHERE line = ?", (line.number,))
        return bool(found)

    def warn_of_unchecked(self) -> None:
        """Call it once `has` has seen every line."""
        for condition, doubt in (
            ("NOT asked", "answer lines that the input no longer has"),
            ("asked AND request_hash IS NULL", "have no request_hash, so a changed request would not show"),
        ):
            query = f"SELECT COUNT(*), MIN(line) FROM answered WHERE {condition}"
            count, first = self._index.execute(query).fetchone()
            if count:
                logger.warning("%s: %d results, from batch_req_%d on, %s.", self._path, count, first, doubt)

    def progress_hash(self) -> str:
        """Tells apart runs that start with different lines answered."""
        digest = hashlib.sha256()
        for (number,) in self._index.execute("SELECT line FROM answered ORDER BY line"):
            digest.update(b"%d," % number)
        return digest.hexdigest()

    def first_use(self, line: Line) -> int:
        """The number of the first line that had this one's custom_id."""
        key = json.dumps(line.custom_id)
        self._index.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, line.number))
        return self._index.execute("SELECT line FROM seen WHERE custom_id = ?", (key,)).fetchone()[0]

    async def write(self, line: Line, outcome: Json | ApiError) -> None:
        record = {
            "id": f"batch_req_{line.number}",
            "custom_id": line.custom_id,
            "request_hash": line.request_hash,
            "response": None,
            "error": None,
        }
        if isinstance(outcome, ApiError):
            record["error"] = outcome.body()["error"] | {"line": line.number}
        else:
            record["response"] = {"status_code": 200, "request_id": outcome["id"], "body": outcome}
        text = b"".join(await encode(record, json.JSONEncoder())).decode()
        try:
            self._append(text + "\n")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ValueError(f"cannot write {self._path}: {error.strerror}; --resume continues") from None

    def _append(self, text: str) -> None:
        """Writes all of it or none, so that a later result never follows half of this one."""
        data, written = text.encode(self._encoding), 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            if self._path.is_file():
                self._file.truncate(self._file.seek(-written, io.SEEK_END))
            raise

    def _lock(self) -> None:
        """The lock is on the file, whichever path leads to it, and ends with the process."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run-batch is writing {self._path}; wait for it, or stop it") from None
        except OSError as error:
            logger.warning("Cannot lock %s (%s); run one batch on it at a time.", self._path, error.strerror)

    def _recover(self) -> None:
        """Notes the lines that are answered, and leaves the file ready for the next result."""
        with self._path.open("rb") as file:
            # An editor may have changed the encoding. New results must follow it, in its byte order.
            while mark := "".encode(encoding := json.detect_encoding(file.peek(4))):
                file.read(len(mark))
            position, end, last = file.tell(), 0, "\n"
            lines = io.TextIOWrapper(file, encoding, "backslashreplace", newline="")
            for number, text in enumerate(lines, 1):
                position += len(text.encode(encoding))
                if not text.strip():
                    continue
                try:
                    self._note(text)
                except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
                    where = f"{self._path}:{number}"
                    if not _is_cut_short(text, error) or any(map(str.strip, lines)):
                        raise ValueError(
                            f"{where}: this is not a result of run-batch; mend or delete the line"
                        ) from None
                    logger.warning("%s: dropping a half-written result; its request will run again.", where)
                else:
                    end, last, self._encoding = position, text, encoding
        self._file.truncate(end)
        if not last.endswith(("\n", "\r")):
            self._append("\n")

    def _note(self, text: str) -> None:
        record = json.loads(text.encode())
        number = int(str(record["id"]).removeprefix("batch_req_"))
        request_hash = record.get("request_hash") and str(record["request_hash"])
        row = (number, json.dumps(record["custom_id"]), request_hash)
        self._index.execute("INSERT INTO answered (line, custom_id, request_hash) VALUES (?, ?, ?)", row)


def _is_cut_short(text: str, error: Exception) -> bool:
    """As a kill leaves a result. One that has its end was damaged by hand, and is worth mending."""
    has_start = _RESULT_START.startswith(text.rstrip()[: len(_RESULT_START)])
    return isinstance(error, json.JSONDecodeError) and has_start and not _ANSWER_END.search(text)
