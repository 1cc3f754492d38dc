"""Spellings that argparse lacks: dotted keys into JSON flags, and underscores for dashes."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, get_origin

from compilation.errors import ConfigError
from compilation.option_types import Mismatch, Text, to_items
from compiled_llm.config.schema import (
    Field,
    Schema,
    is_config,
    merge,
    negations,
    nest,
    optional_config,
    short_names,
)

_FLAG = re.compile(
    r"(?P<dashes>--?)(?P<name>[\w-]+)(?P<keys>(?:\.[\w-]+)*)(?P<plus>\+?)(?P<value>=.*)?", re.S
)


class _DottedFlag(NamedTuple):
    field: Field
    keys: list[str]
    text: str
    append: bool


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
            for flag in dotted:
                setattr(namespace, flag.field.name, _apply(flag, getattr(namespace, flag.field.name)))
        except ConfigError as error:
            parser.error(str(error))
        return namespace, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


def _separate(args: Sequence[str], schema: Schema) -> tuple[list[str], list[_DottedFlag]]:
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
            dotted.append(_DottedFlag(field, match["keys"][1:].split("."), text, bool(match["plus"])))
    return plain, dotted


def _apply(flag: _DottedFlag, given: dict[str, Any] | None) -> dict[str, Any]:
    keys = flag.keys if get_origin(flag.field.type) is dict else [key.replace("-", "_") for key in flag.keys]
    value: Any = None if flag.text == "null" else Text(flag.text)
    if flag.append:
        earlier: Any = given
        for key in keys:
            earlier = earlier.get(key) if isinstance(earlier, dict) else None
        try:
            value = to_items(earlier or []) + to_items(flag.text)
        except Mismatch:
            raise ConfigError(
                f"cannot append {flag.text!r} to {'.'.join(keys)}: both must be lists"
            ) from None
    return merge(given, nest(keys, value))
