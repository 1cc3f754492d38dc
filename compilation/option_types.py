"""Reads a value as a declared type, whether it arrives as a Python object or as text from a flag or file."""

import contextlib
import dataclasses
import enum
import json
import math
import numbers
import os
import re
import types
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, Union, get_args, get_origin


class Mismatch(Exception):
    """The value is not of the type. The caller knows the option's name and words the message."""


class Text(str):
    """Text from a flag or a file. Where no type is declared, it is read as what it looks like."""


_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_MULTIPLES = {
    suffix: base**power
    for base, suffixes in ((1000, "kmgt"), (1024, "KMGT"))
    for power, suffix in enumerate(suffixes, start=1)
}
_SCALAR_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union other than None, or else the type itself."""
    members = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)
    return tuple(member for member in members if member is not type(None))


def choices(kind: Any) -> tuple[str, ...]:
    """The names that a Literal or an Enum takes; empty for other types."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(kind.__members__) if isinstance(kind, enum.EnumMeta) else ()


def describe(kind: Any) -> str:
    """The type in words, for messages and docs."""
    return " or ".join(_describe_one(member) for member in alternatives(kind))


def _describe_one(kind: Any) -> str:
    if isinstance(kind, type) and issubclass(kind, enum.IntEnum):
        return "one of " + ", ".join(f"{member.name} ({member.value})" for member in kind)
    if names := choices(kind):
        return f"one of {', '.join(names)}" if len(names) > 1 else repr(names[0])
    if get_origin(kind) is list:
        return f"a list, each item {describe(get_args(kind)[0])}"
    return _SCALAR_NAMES.get(kind, "a JSON object")


def convert(kind: Any, value: Any) -> Any:
    if kind is Any:
        return _guess(value)
    if value is None and type(None) in get_args(kind):
        return None
    *others, last = alternatives(kind)
    for member in others:
        with contextlib.suppress(Mismatch):
            return _convert_one(member, value)
    return _convert_one(last, value)


def _guess(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key) if isinstance(key, str) else key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, Text):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(value)
    for read in (_to_int, _to_float, _to_bool):
        with contextlib.suppress(Mismatch):
            return read(value)
    return str(value)


def _convert_one(kind: Any, value: Any) -> Any:
    if choices(kind):
        return _to_choice(kind, value)
    if get_origin(kind) is list:
        return [convert(get_args(kind)[0], item) for item in to_items(value)]
    if get_origin(kind) is dict:
        return {_to_str(key): convert(get_args(kind)[1], item) for key, item in to_mapping(value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return value if isinstance(value, kind) else kind(**to_mapping(value))
    return {bool: _to_bool, int: _to_int, float: _to_float, str: _to_str}[kind](value)


def _to_bool(value: Any) -> bool:
    if (word := str(value).strip().lower()) in _BOOLEANS:
        return _BOOLEANS[word]
    raise Mismatch


def _to_int(value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    match = re.fullmatch(
        r"([-+]?\d+(?:_\d+)*(?:\.\d+)?(?:[eE][-+]?\d{1,2})?)([kmgtKMGT]?)", str(value).strip()
    )
    # 8.000 is eight thousand to some people and eight to others.
    if match and not re.fullmatch(r"\d{1,3}\.\d{3}", match[0]):
        number = Fraction(match[1]) * _MULTIPLES.get(match[2], 1)
        if number.denominator == 1:
            return int(number)
    raise Mismatch


def _to_float(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise Mismatch


def _to_str(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    raise Mismatch


def _to_choice(kind: Any, value: Any) -> Any:
    if isinstance(kind, enum.EnumMeta) and isinstance(value, kind):
        return value
    for name in choices(kind):
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return kind[name] if isinstance(kind, enum.EnumMeta) else name
    if isinstance(kind, type) and issubclass(kind, enum.IntEnum):
        with contextlib.suppress(ValueError):
            return kind(_to_int(value))
    raise Mismatch


def to_items(value: Any) -> list[Any]:
    """A list from any collection, a JSON array, comma-separated text or a lone item."""
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            return _from_json(value)
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, Mapping):
        raise Mismatch
    return list(value) if isinstance(value, Iterable) else [value]


def to_mapping(value: Any) -> dict[str, Any]:
    """A dict from any mapping or a JSON object."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _from_json(value)
    if not isinstance(value, Mapping):
        raise Mismatch
    if not all(isinstance(key, str) for key in value):
        raise Mismatch("its keys must be strings")
    return dict(value)


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Mismatch(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None


def expand_home(path: Any) -> Any:
    """Expands ~, which no shell has done for a path from a file or a keyword. An empty path is unset."""
    return (os.path.expanduser(path) or None) if isinstance(path, str | os.PathLike) else path


def to_json(value: Any) -> Any:
    """The value as plain data: enums by name, configs as dicts."""
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else value
