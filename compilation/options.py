"""Declares an option once. Validation, flags, YAML keys, docs and the compile-cache key derive from that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

from compilation.errors import ConfigError, suggest
from compilation.option_types import MASK as MASK
from compilation.option_types import Mismatch, OutOfRange, convert, describe, to_json

T = TypeVar("T")
Field = dataclasses.Field[Any]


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
    # A field's metadata is these arguments, by name.
    field = functools.partial(dataclasses.field, metadata=dict(locals()), repr=not secret)
    return field(default_factory=default.copy) if isinstance(default, list | dict) else field(default=default)


# For an option that compiled code does not depend on.
runtime_option = functools.partial(option, shapes_code=False)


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


def options_of(cls: Any) -> dict[str, Field]:
    return {field.name: field for field in dataclasses.fields(cls)}


def default_of(field: Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def check_values(fields: Mapping[str, Field], values: Mapping[str, Any], what: str) -> dict[str, Any]:
    """A key is an option's name or alias, written with dashes or underscores."""
    by_key = {key: each for each in fields.values() for key in (each.name, *each.metadata.get("aliases", ()))}
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if (field := by_key.get(name.replace("-", "_"))) is None:
            raise ConfigError(f"unknown {what} {name!r}{suggest(name, fields)}")
        if field.name in checked:
            raise ConfigError(f"{field.name} is given twice, the second time as {name!r}")
        checked[field.name] = check_value(field, value)
    return checked


def check_value(field: Field, value: Any) -> Any:
    """The value as the field's type, or a ConfigError that says what the field takes."""
    normalize, low, high = map(field.metadata.get, ("normalize", "minimum", "maximum"))
    try:
        return convert(field.type, normalize(value) if normalize and value is not None else value, low, high)
    except Mismatch as mismatch:
        shown = MASK if field.metadata.get("secret") else repr(value)
        reason = f" ({mismatch})" if mismatch.args else ""
        raise ConfigError(f"{field.name} must be {describe(field.type)}; got {shown}{reason}") from None
    except OutOfRange as number:
        one_sided = f"at least {low}" if high is None else f"at most {high}"
        allowed = one_sided if None in (low, high) else f"from {low} to {high}"
        raise ConfigError(f"{field.name} must be {allowed}; got {number}") from None


def code_shaping_values(config: Any) -> Any:
    """The values of a config, and of those inside it, that belong in the compile-cache key."""
    if not dataclasses.is_dataclass(config):
        return to_json(config)
    names = [name for name, field in options_of(config).items() if field.metadata["shapes_code"]]
    return {name: code_shaping_values(getattr(config, name)) for name in names}
