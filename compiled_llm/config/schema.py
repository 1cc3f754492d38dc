"""Every option that an EngineArgs takes, gathered from the config classes."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from compilation.config import CompilationConfig
from compilation.errors import ConfigError, suggest
from compilation.option_types import alternatives
from compilation.options import Field, options_of
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.server import FrontendConfig, ServerConfig
from compiled_llm.config.vllm_options import UNSUPPORTED, refusal

# The rest of CompilationConfig is reached only through compilation_config.
_COMPILATION_SHORTCUTS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "debug_dump_path")


def is_config(field: Field) -> bool:
    return dataclasses.is_dataclass(field.type)


def optional_config(field: Field) -> Any:
    """The class of a config that may be absent. It is one option, so its keys may be others' names."""
    kind = alternatives(field.type)[0]
    return kind if dataclasses.is_dataclass(kind) and not is_config(field) else None


def is_switch(field: Field) -> bool:
    return alternatives(field.type) == (bool,)


def leaves(config: Any, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """The options of a config and of those inside it, each with its dotted path."""
    for name, field in options_of(config).items():
        if is_config(field):
            yield from leaves(field.type, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def short_names(field: Field) -> list[str]:
    """Aliases such as O, tp and dpl. A longer alias counts only inside the option's own config."""
    return [alias for alias in field.metadata.get("aliases", ()) if len(alias) <= 3]


def negations(field: Field) -> list[str]:
    """The names that turn a switch off."""
    if not is_switch(field):
        return []
    opposite = [field.name.replace("enable_", "disable_", 1)] if field.name.startswith("enable_") else []
    return [f"no_{field.name}", *opposite]


class Schema:
    """Names are unique across all configs, so a name alone identifies an option."""

    def __init__(self, extra_configs: Iterable[type] = ()) -> None:
        own = options_of(EngineConfig)
        sections = {name: field for name, field in own.items() if is_config(field)}
        # The options that have a keyword and a flag of their own, by the config that declares them.
        self.groups: dict[Any, list[Field]] = {
            section.type: list(options_of(section.type).values()) for section in sections.values()
        }
        shortcuts = [options_of(CompilationConfig)[name] for name in _COMPILATION_SHORTCUTS]
        self.groups[CompilationConfig] = [sections["compilation_config"], *shortcuts]
        self.groups[EngineConfig] = [field for name, field in own.items() if name not in sections]

        self.options = {field.name: field for _, field in leaves(EngineConfig)}
        for extra in extra_configs:
            self.groups[extra] = list(options_of(extra).values())
            for _, field in leaves(extra):
                if self.options.setdefault(field.name, field) is not field:
                    raise ConfigError(f"{extra.__name__} declares {field.name}, which is already an option")

        self.flags = {field.name: field for fields in self.groups.values() for field in fields}
        # A whole config can be given too, as in attention_config={"backend": "triton"}.
        self.keywords = self.flags | sections

    def find(self, name: str, inside: Field | None = None) -> tuple[Field, bool]:
        """The option that a key names, at the top or `inside` a config, and whether the key negates it."""
        key = name.replace("-", "_")
        fields = self.keywords if inside is None else options_of(inside.type)
        if key in fields:
            return fields[key], False
        for field in fields.values():
            aliases = short_names(field) if inside is None else field.metadata.get("aliases", ())
            if key in (*aliases, *negations(field)):
                return field, key in negations(field)
        if inside is not None and key in self.flags:
            raise ConfigError(f"{name} is not part of {inside.name}; it is an option of its own")
        what = "option" if inside is None else f"{inside.name} key"
        known = [other.replace("_", "-") if "-" in name else other for other in fields]
        raise ConfigError(explain_missing(name) or f"unknown {what} {name!r}{suggest(name, known)}")


def explain_missing(name: str) -> str | None:
    """Why a name that is no typo is still not an option where it was given."""
    key = name.replace("-", "_")
    if key in UNSUPPORTED:
        return refusal(name)
    if key in options_of(ServerConfig) | options_of(FrontendConfig):
        return f"{name} is an option of `compiled-llm serve` and AsyncEngineArgs; it has no use here"
    if key == "attention_config":
        return f"{name} is an option of vLLM that this engine does not have; use attention_backend"
    if key == "level":
        return "there is no option 'level'; use optimization_level (-O) or compilation_config.mode"
    for path, field in leaves(CompilationConfig):
        if field.name == key:
            return f"{name} belongs in compilation_config, as in -cc.{path}=VALUE"
    return None


def nest(keys: list[str], value: Any) -> Any:
    """{"a": {"b": value}} for the keys a, b."""
    return {keys[0]: nest(keys[1:], value)} if keys else value


def merge(below: Any, above: Any) -> Any:
    """`above`, except that two mappings are merged key by key."""
    if isinstance(below, Mapping) and isinstance(above, Mapping):
        return {**below, **{key: merge(below.get(key), value) for key, value in above.items()}}
    return above
