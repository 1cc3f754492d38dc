"""Images in messages. While messages are reshaped their content is one string, with a mark for each image."""

import re
import secrets
import urllib.parse
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from compiled_llm.chat.conversation import Json
from compiled_llm.requests.inputs import RequestError

# No text can hold these by chance or by design, and they never reach a prompt.
_SECRET = secrets.token_hex(16)
_IMAGE, _BOUNDARY = f"<{_SECRET} image>", f"<{_SECRET} part>"
_TYPES = ("image_url", "input_image", "image", "image_pil")


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def image_sources(messages: Any) -> list[Any]:
    """In their order, from messages that have not been checked yet."""
    listed = messages if isinstance(messages, list | tuple) else ()
    contents = (each.get("content") for each in listed if isinstance(each, Mapping))
    return [
        _source(part) for parts in contents if isinstance(parts, list) for part in parts if is_image(part)
    ]


def joined(parts: Sequence[str | None]) -> str:
    """None stands for an image. Beside one, texts stay parts of their own."""
    if None not in parts:
        return "\n".join(map(str, parts))
    return _BOUNDARY.join(_IMAGE if part is None else part for part in parts)


def has_images(content: str) -> bool:
    return _IMAGE in content


def as_parts(content: str) -> list[Json]:
    """As the templates of Transformers' processors take them."""
    pieces = (each for text in content.split(_BOUNDARY) for each in re.split(f"({_IMAGE})", text) if each)
    parts = [{"type": "image"} if each == _IMAGE else {"type": "text", "text": each} for each in pieces]
    return parts or [{"type": "text", "text": ""}]


def as_text(content: str, placeholder: str) -> str:
    return content.replace(_BOUNDARY, "\n").replace(_IMAGE, placeholder)


def without_tokens(value: Any, tokens: Collection[str]) -> Any:
    """Puts a zero-width space into each of the tokens, so that a text about SVG's <image> stays text."""
    if isinstance(value, str):
        for token in tokens:
            value = value.replace(token, f"{token[0]}\u200b{token[1:]}")
    elif isinstance(value, list | tuple):
        return [without_tokens(each, tokens) for each in value]
    elif isinstance(value, Mapping):
        return {without_tokens(key, tokens): without_tokens(each, tokens) for key, each in value.items()}
    return value


def _source(part: Mapping[str, Any]) -> Any:
    match part:
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"url": str(url)}:
            return url
        case {"path": str(path)}:
            return f"file:{urllib.parse.quote(path, errors='replace')}"
        case {"image": source} | {"image_pil": source} if source is not None:
            return source
    raise RequestError(
        f"an image must be {{'type': 'image_url', 'image_url': {{'url': ...}}}}; got {part!r:.80}", "messages"
    )
