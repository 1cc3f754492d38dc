"""The origins of web pages, as browsers write them."""

import re
from typing import Any

from compilation.errors import ConfigError
from compilation.option_types import convert, to_items

_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:.]+\])(:\d+)?/?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origin(text: str) -> str | None:
    """In lower case, without a default port or a last slash. None if the text is no origin."""
    if match := _ORIGIN.fullmatch(text.lower()):
        scheme, host, port = match.groups("")
        return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"
    # That of local files, and of any page in a sandboxed frame.
    return text if text == "null" else None


def host_of(origin: str) -> str:
    """Empty if it has none."""
    match = _ORIGIN.fullmatch(origin.lower())
    return match[2].strip("[]") if match else ""


def read_allowed_origins(given: Any) -> list[str]:
    """Each item may be a JSON list in turn, as each use of the flag may."""
    origins = []
    for text in (each for item in to_items(given) for each in convert(list[str], item)):
        if not (origin := text if text == "*" else read_origin(text)):
            raise ConfigError(
                f"allowed_origins takes '*' or origins such as https://example.com:8443, in ASCII and "
                f"with no path or wildcard; got {text!r:.200}"
            )
        origins.append(origin)
    return origins
