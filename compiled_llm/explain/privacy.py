"""Keeps this machine's folders, and the user's name in them, out of a report that will be shared."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ABSOLUTE = re.compile(r"(?<![\w/.…<)\]])(~|/[\w.-]+)(?:/[^\s/'\"`,;:()]+)+")


def without_folders(report: dict[str, Any]) -> dict[str, Any]:
    """Of each absolute path only the last name stays, as in …/config.json."""
    # These are known whole, so they are found even with a space or a quote in them.
    known = {text.rstrip("/") for text in _strings(report["config"]) if _is_local(text)}
    names = {path: f"…/{Path(path).name}" for path in known} | {os.path.expanduser("~").rstrip("/"): "~"}
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    whole = re.compile(rf"(?<![\w/.])(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?![\w.-])")

    def shorten(path: re.Match[str]) -> str:
        return f"…/{Path(path[0]).name}" if path[1] == "~" or os.path.isdir(path[1]) else path[0]

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        if not isinstance(value, str) or "/" not in value:
            return value
        return _ABSOLUTE.sub(shorten, whole.sub(lambda path: names[path[0]], value))

    return clean(report)


def _is_local(text: str) -> bool:
    return text.startswith("/") and os.path.isdir("/" + text.split("/")[1])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
