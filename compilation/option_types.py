"""Reads a value as a declared type, whether it arrives as a Python object or as text from a flag or file."""

import contextlib
import dataclasses
import enum
import json
import numbers
import os
import re
import types
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

if TYPE_CHECKING:
    from pydantic_core import CoreSchema

MASK = "***"


class Mismatch(ValueError):
    """The value is not of the type. The caller knows the option's name and words the message."""


class OutOfRange(ValueError):
    """Holds a number that is beyond its bounds."""


class Text(str):
    """Text from a flag or a file. Where no type is declared, it is read as what it looks like."""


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


def convert(kind: Any, value: Any, minimum: int | None = None, maximum: int | None = None) -> Any:
    # Imported only once there is a value, to keep --help quick. Pydantic's core alone loads in under a
    # third of the time that its dataclasses and type adapters need.
    from pydantic_core import SchemaValidator, ValidationError

    try:
        return SchemaValidator(_schema(kind, minimum, maximum)).validate_python(value)
    except ValidationError as error:
        problems = error.errors()
    for problem in problems:
        if problem["type"] in ("greater_than_equal", "less_than_equal"):
            raise OutOfRange(problem["input"])
    raise problems[-1].get("ctx", {}).get("error") or Mismatch


def _schema(kind: Any, low: int | None, high: int | None) -> "CoreSchema":
    """Pydantic's rules for a type, behind the spellings that it lacks."""
    from pydantic_core import core_schema as schemas

    read, before = schemas.no_info_plain_validator_function, schemas.no_info_before_validator_function
    if alternatives(kind) != (kind,):
        members = [_schema(member, low, high) for member in alternatives(kind)]
        either = schemas.union_schema([*members], mode="left_to_right")
        return schemas.nullable_schema(either) if type(None) in get_args(kind) else either
    if choices(kind):
        return read(lambda value: _to_choice(kind, value))
    if get_origin(kind) is list:
        return before(to_items, schemas.list_schema(_schema(get_args(kind)[0], low, high)))
    if get_origin(kind) is dict:
        return before(to_mapping, schemas.dict_schema(read(_to_str), _schema(get_args(kind)[1], None, None)))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return read(lambda value: value if isinstance(value, kind) else kind(**to_mapping(value)))
    if kind is Any:
        return read(_guess)
    # Going through text keeps true from passing for a number.
    return {
        bool: before(lambda value: str(value).strip(), schemas.bool_schema()),
        float: before(str, schemas.float_schema(ge=low, le=high, allow_inf_nan=False)),
        int: before(_to_int, schemas.int_schema(ge=low, le=high)),
        str: read(_to_str),
    }[kind]


def _guess(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key) if isinstance(key, str) else key: _guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if not isinstance(value, Text):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(value)
    # Pydantic would take the letters y, n, t and f for booleans.
    return convert(int | float | bool | str if len(value) > 1 else str, value)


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
    """The value as plain data: enums by name, and configs as dicts with their secrets masked."""
    if dataclasses.is_dataclass(value):
        secrets = [field.name for field in dataclasses.fields(value) if field.metadata.get("secret")]
        values = {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return values | {name: MASK for name in secrets if values[name] is not None}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else value
