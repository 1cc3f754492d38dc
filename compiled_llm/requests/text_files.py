"""Reads text files in the encodings that editors and shells save them in."""

import io
import json
import os
from pathlib import Path


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    """The text, with every line ending in a bare newline."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(
            f"{name}:{line}: this is not {error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name}:{line}: holds a NUL byte, so it is not text; save the file as UTF-8")
    return text
