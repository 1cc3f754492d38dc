"""The value of each option, and where it came from."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from compilation.config import CompilationConfig
from compilation.errors import ConfigError
from compilation.option_types import Mismatch, to_mapping
from compilation.options import Field, check_value, check_values, default_of, options_of
from compiled_llm.config.schema import Schema, is_config, merge, nest, optional_config
from compiled_llm.config.vllm_options import is_harmless

T = TypeVar("T")


class FileKey(str):
    """A key that remembers its file and line."""

    location: str

    def __new__(cls, name: str, location: str = "") -> Self:
        key = super().__new__(cls, name)
        key.location = location
        return key


class Setting(NamedTuple):
    value: Any
    source: str
    # Whether the user chose the value.
    explicit: bool = False


class Settings:
    """Starts as what the user gave; resolution then fills and overrides."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._settings: dict[str, Setting] = {}

    def read(self, values: Mapping[str, Any], source: str) -> dict[str, Setting]:
        """Checks the values of one source. None is the same as leaving an option out."""
        found: dict[str, Setting] = {}
        for name, setting in self._walk(values, source):
            if name in found and not isinstance(setting.value, dict):
                raise ConfigError(
                    f"{name} is set twice ({found[name].source} and {setting.source}); keep one"
                )
            found[name] = _over(found.get(name), setting)
        return found

    def add(self, values: Mapping[str, Any], source: str) -> None:
        """Adds a source of the user's, which takes precedence over those added before."""
        for name, setting in self.read(values, source).items():
            self._settings[name] = _over(self._settings.get(name), setting)

    def _walk(
        self, values: Mapping[str, Any], source: str, inside: Field | None = None, location: str | None = None
    ) -> Iterator[tuple[str, Setting]]:
        for key, value in values.items():
            where = key.location if isinstance(key, FileKey) else location
            try:
                name, *deeper = key.lstrip("-").split(".")
                if not deeper and is_harmless(name, value):
                    continue
                field, negated = self.schema.find(name, inside)
                if value is None and field.name == "api_key" and isinstance(key, FileKey):
                    # A template that failed to fill it in would otherwise open the server to all.
                    raise ConfigError("api_key is empty; give it a value, or leave it out")
                if value is None:
                    continue
                value = nest(deeper, value)
                if is_config(field):
                    value = given_fields(field, value)
                elif kind := optional_config(field):
                    # It stays a dict until it is built, as each source may give only some of its keys.
                    value = check_values(options_of(kind), given_fields(field, value), f"{field.name} key")
                else:
                    value = check_value(field, value)
            except ConfigError as error:
                raise ConfigError(f"{where}: {error}" if where else str(error)) from None
            if is_config(field):
                yield from self._walk(value, source, field, where)
            else:
                yield field.name, Setting(not value if negated else value, where or source, explicit=True)

    def __getitem__(self, name: str) -> Any:
        return self._settings[name].value if name in self._settings else default_of(self.schema.options[name])

    def source(self, name: str) -> str:
        return self._settings[name].source if name in self._settings else "default"

    def is_explicit(self, name: str) -> bool:
        return name in self._settings and self._settings[name].explicit and self[name] is not None

    def fill(self, name: str, value: Any, source: str) -> None:
        """Sets an option unless something already has."""
        if name not in self._settings or self[name] is None:
            self._settings[name] = Setting(value, source)

    def override(self, name: str, value: Any, source: str) -> None:
        if self[name] != value:
            self._settings[name] = Setting(value, source)

    def unset(self, name: str) -> None:
        self._settings.pop(name, None)

    def refine(self, name: str, value: Any) -> None:
        """Completes or respells a value, which still counts as coming from where it did."""
        self._settings[name] = Setting(value, self.source(name), self.is_explicit(name))

    def extend(self, name: str, items: list[Any], source: str) -> None:
        """Appends the items that a list does not have yet."""
        if new := [item for item in items if item not in self[name]]:
            sources = f"{self.source(name)}, {source}" if self[name] else source
            self._settings[name] = Setting(self[name] + new, sources, self.is_explicit(name))

    def build(self, config: type[T]) -> T:
        values = {
            name: self.build(field.type) if isinstance(field.type, type) and is_config(field) else self[name]
            for name, field in options_of(config).items()
        }
        return config(**values)


def _over(below: Setting | None, above: Setting) -> Setting:
    return above._replace(value=merge(below.value, above.value)) if below else above


def given_fields(field: Field, value: Any) -> dict[str, Any]:
    """What an option that holds a config, or any JSON object, was given: a dict, JSON or an instance."""
    if dataclasses.is_dataclass(value) and type(value) in (field.type, optional_config(field)):
        own = options_of(value)
        return {name: getattr(value, name) for name in own if getattr(value, name) != default_of(own[name])}
    if field.type is CompilationConfig and isinstance(value, int | str) and "{" not in str(value):
        return {"mode": value}
    try:
        return to_mapping(value)
    except Mismatch as mismatch:
        reason = f" ({mismatch})" if mismatch.args else ""
        raise ConfigError(f"{field.name} must be a JSON object; got {value!r}{reason}") from None
