"""Puts the report, the styles and the scripts into one HTML file."""

import base64
import hashlib
import json
from pathlib import Path
from string import Template
from typing import Any

_SCRIPTS = (
    "elements",
    "focus",
    "stages",
    "address",
    "layout",
    "graph",
    "details",
    "pieces",
    "tables",
    "profile",
    "frame",
)


def render_page(report: dict[str, Any]) -> str:
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    return Template(_read("page.html")).substitute(
        # The scripts only ever show it as text. Without a <, nothing in it can end its element either.
        report=json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
        style=_read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
