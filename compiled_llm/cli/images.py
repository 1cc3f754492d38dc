"""Images that are named on the command line."""

import os
from pathlib import Path
from typing import Any

from compiled_llm.requests.inputs import RequestError


def image_argument(name: str) -> str | Path:
    """A file is the user's own, and needs no permission. A URL does."""
    if name.lower().startswith(("data:", "http:", "https:", "file:")):
        return name
    if not os.path.isfile(path := os.path.expanduser(name)):
        raise RequestError(f"there is no image file {name!r:.200}")
    return Path(path)


def user_message(text: str, images: list[str | Path]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
