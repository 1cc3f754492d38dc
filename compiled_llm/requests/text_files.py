"""Reads text files in the encodings that editors and shells save them in."""

import codecs
import os
import re
from pathlib import Path

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    """The text, with every line ending in a bare newline and no byte order mark."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(re.split(r"\r\n?|\n", data[: error.start].decode(encoding, "replace")))
        raise ValueError(
            f"{name}:{line}: this is not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    # Files that were joined keep a mark at the start of each part. DOS tools end a file with Ctrl-Z.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name}:{line}: holds a NUL byte, so it is not text; save the file as UTF-8")
    return text


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte that each Latin character has on the same side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 4 > min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
