"""Spellings that argparse lacks: dotted keys into JSON flags, and underscores for dashes."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, get_origin

from compilation.errors import ConfigError
from compilation.option_types import Mismatch, Text, to_items
from compilation.options import Field
from compiled_llm.config.schema import Schema, is_config, merge, negations, nest, optional_config, short_names

_FLAG = re.compile(
    r"(?P<dashes>--?)(?P<name>[\w-]+)(?P<keys>(?:\.[\w-]+)*)(?P<plus>\+?)(?P<value>=.*)?", re.S
)


def takes_json(field: Field) -> bool:
    return is_config(field) or optional_config(field) is not None or get_origin(field.type) is dict


def accept_dotted_flags(parser: argparse.ArgumentParser, schema: Schema) -> None:
    """Wraps this one parser's parsing, so that the caller's own kind of ArgumentParser will do."""
    parse_plain = parser.parse_known_args

    def parse_known_args(args: Sequence[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        try:
            plain, dotted = _separate(sys.argv[1:] if args is None else args, schema)
            namespace, unknown = parse_plain(plain, namespace)
            # Applied last, so that a dotted key wins over the JSON on either side of it.
            for field, flag, text in dotted:
                setattr(namespace, field.name, _apply(field, flag, text, getattr(namespace, field.name)))
        except ConfigError as error:
            parser.error(str(error))
        return namespace, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


def _separate(
    args: Sequence[str], schema: Schema
) -> tuple[list[str], list[tuple[Field, re.Match[str], str]]]:
    """The arguments for argparse, and each dotted flag with its option and value."""
    by_name = {
        name: field
        for field in schema.flags.values()
        for name in (field.name, *short_names(field), *negations(field))
    }
    plain, dotted = [], []
    remaining = iter(args)
    for arg in remaining:
        match = _FLAG.fullmatch(arg)
        field = by_name.get(match["name"].replace("-", "_")) if match else None
        if arg == "--":
            plain += [arg, *remaining]
        elif not match or not field or (match["keys"] and not takes_json(field)):
            plain.append(arg)
        elif not match["keys"]:
            plain.append(match["dashes"] + match["name"].replace("_", "-") + arg[match.end("name") :])
        else:
            text = match["value"][1:] if match["value"] else next(remaining, None)
            if text is None or (text.startswith("--") and not match["value"]):
                raise ConfigError(f"{arg} needs a value, as in {arg}=true")
            dotted.append((field, match, text))
    return plain, dotted


def _apply(field: Field, flag: re.Match[str], text: str, given: dict[str, Any] | None) -> dict[str, Any]:
    path = flag["keys"][1:] if get_origin(field.type) is dict else flag["keys"][1:].replace("-", "_")
    value: Any = None if text == "null" else Text(text)
    if flag["plus"]:
        earlier: Any = given
        for key in path.split("."):
            earlier = earlier.get(key) if isinstance(earlier, dict) else None
        try:
            value = to_items(earlier or []) + to_items(text)
        except Mismatch:
            raise ConfigError(f"cannot append {text!r} to {path}: both must be lists") from None
    return merge(given, nest(path.split("."), value))
