"""Writes the reference half of docs/configuration.md: `python -m compiled_llm.config.docs PAGE`."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from compilation.config import CompilationConfig
from compilation.option_types import describe
from compilation.options import Field, options_of
from compiled_llm.config import environment
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.flags import help_text, spellings
from compiled_llm.config.schema import Schema, is_config, leaves, optional_config
from compiled_llm.config.server import FrontendConfig, ServerConfig

MARKER = "<!-- Generated from here on: python -m compiled_llm.config.docs docs/configuration.md -->"


def updated(page: str) -> str:
    """The page with everything after the marker written afresh."""
    parts = [
        page.partition(MARKER)[0] + MARKER,
        "## Options",
        "*Key* marks what is in the compile-cache key.",
    ]
    for config, fields in Schema([ServerConfig, FrontendConfig]).groups.items():
        parts += [f"### {config.__name__}", inspect.getdoc(config) or ""]
        parts.append(_option_table("Flag", [(spellings(field), field) for field in fields]))
        if config is CompilationConfig:
            keys = [([path, *field.metadata["aliases"]], field) for path, field in leaves(config)]
            parts.append(_option_table("Inside `-cc`", keys))
        for field in fields:
            if kind := optional_config(field):
                keys = [([path], key) for path, key in leaves(kind)]
                parts.append(_option_table(f"Inside `{field.name}`", keys))
    variables = [(f"`{name}`", meaning) for name, meaning in environment.VARIABLES.items()]
    parts += ["## Environment variables", _table(("Variable", "Meaning"), variables)]
    return "\n\n".join(parts) + "\n"


def _option_table(heading: str, options: list[tuple[list[str], Field]]) -> str:
    in_key = set(_in_cache_key(EngineConfig))
    rows = [
        (
            ", ".join(f"`{name}`" for name in names),
            describe(field.type),
            "yes" if field in in_key else "",
            help_text(field).replace("*", r"\*"),
        )
        for names, field in options
    ]
    return _table((heading, "Type", "Key", "Meaning"), rows)


def _in_cache_key(config: Any) -> Iterator[Field]:
    for field in options_of(config).values():
        if field.metadata["shapes_code"]:
            yield field
            yield from _in_cache_key(field.type) if is_config(field) else ()


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ("---",) * len(headings), *rows))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
