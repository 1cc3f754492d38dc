"""Declares an option once. Validation, flags, YAML keys, docs and the compile-cache key derive from that."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

from compilation.errors import ConfigError, suggest
from compilation.option_types import Mismatch, convert, describe, to_json

T = TypeVar("T")
MASK = "***"


def option(
    default: Any,
    help: str,
    *,
    shapes_code: bool = True,
    minimum: int | None = None,
    maximum: int | None = None,
    aliases: tuple[str, ...] = (),
    normalize: Callable[[Any], Any] | None = None,
    secret: bool = False,
    several: str | None = None,
) -> Any:
    """A field of a `@config` class.

    In a config that the compile-cache key covers, a value is in the key unless `shapes_code` is false.
    `minimum` and `maximum` bound a number, or each number of a list. `normalize` maps other spellings of a
    value before its type is checked. `several` lets the flag of a list of strings take more than one value
    at a time, and is what help calls each.
    """
    metadata = {
        "help": help,
        "shapes_code": shapes_code,
        "minimum": minimum,
        "maximum": maximum,
        "aliases": aliases,
        "normalize": normalize,
        "secret": secret,
        "several": several,
    }
    if isinstance(default, list | dict):
        return dataclasses.field(
            default_factory=lambda: copy.copy(default), metadata=metadata, repr=not secret
        )
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


@dataclass_transform(frozen_default=True)
def config(cls: type[T]) -> type[T]:
    """A frozen dataclass that converts and checks its arguments; `__post_init__` sees the clean values."""
    made: Any = dataclasses.dataclass(frozen=True)(cls)
    store = made.__init__
    fields = options_of(made)

    @functools.wraps(store)
    def checked_init(self: T, *in_order: Any, **values: Any) -> None:
        values = dict(zip(fields, in_order, strict=False)) | values
        store(self, **check_values(fields, values, f"{cls.__name__} option"))

    made.__init__ = checked_init
    return made


def options_of(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _find_option(
    fields: Mapping[str, dataclasses.Field[Any]], name: str, what: str
) -> dataclasses.Field[Any]:
    """Finds an option by name or alias, written with dashes or underscores."""
    for field in fields.values():
        if name.replace("-", "_") in (field.name, *field.metadata.get("aliases", ())):
            return field
    raise ConfigError(f"unknown {what} {name!r}{suggest(name, fields)}")


def check_values(
    fields: Mapping[str, dataclasses.Field[Any]], values: Mapping[str, Any], what: str
) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in values.items():
        field = _find_option(fields, name, what)
        if field.name in checked:
            raise ConfigError(f"{field.name} is given twice, the second time as {name!r}")
        checked[field.name] = check_value(field, value)
    return checked


def check_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """The value as the field's type, or a ConfigError that says what the field takes."""
    normalize = field.metadata.get("normalize")
    try:
        converted = convert(field.type, normalize(value) if normalize and value is not None else value)
    except Mismatch as mismatch:
        shown = MASK if field.metadata.get("secret") else repr(value)
        reason = f" ({mismatch})" if mismatch.args else ""
        raise ConfigError(f"{field.name} must be {describe(field.type)}; got {shown}{reason}") from None
    low, high = field.metadata.get("minimum"), field.metadata.get("maximum")
    for number in converted if isinstance(converted, list) else [converted]:
        if not isinstance(number, int | float):
            continue
        if (low is not None and number < low) or (high is not None and number > high):
            allowed = f"at least {low}" if high is None else f"from {low} to {high}"
            raise ConfigError(f"{field.name} must be {allowed}; got {number}")
    return converted


def code_shaping_values(config: Any) -> dict[str, Any]:
    """The values of a config, and of those inside it, that belong in the compile-cache key."""
    values = {}
    for field in dataclasses.fields(config):
        if field.metadata["shapes_code"]:
            value = getattr(config, field.name)
            values[field.name] = (
                code_shaping_values(value) if dataclasses.is_dataclass(value) else to_json(value)
            )
    return values
