"""Lets an installed package add a model, a format, a pass, an attention backend, a connector or an option."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from compilation.errors import ConfigError, suggest
from compilation.option_types import to_items
from compilation.options import config, option
from model_executor.attention.backends import AttentionBackend, register_attention_backend
from model_executor.formats.registry import register_format
from model_executor.transfer.connector import register_connector

__all__ = ["ENTRY_POINT_GROUP", "AttentionBackend", "Plugin", "config", "load_plugins", "option"]

ENTRY_POINT_GROUP = "compiled_llm.plugins"
Options = TypeVar("Options")


@dataclass
class Plugin:
    """What a plugin's entry point is called with."""

    name: str
    passes: list[str] = field(default_factory=list)
    options: dict[type, Callable[[Any], Mapping[str, Any]]] = field(default_factory=dict)

    def add_model(self, architecture: str, model_class: str) -> None:
        """Runs checkpoints that name `architecture` with `model_class`, an import path (module:Class)."""
        from model_executor.models.registry import register_model

        register_model(architecture, model_class)

    def add_format(self, name: str, matrix_class: str) -> None:
        """Lets `quantization` name a way to store weights: a `Matrix`, by its import path."""
        register_format(name, matrix_class)

    def add_pass(self, import_path: str) -> None:
        """Appends a pass to the `custom_passes` of every engine in compilation mode 3."""
        self.passes.append(import_path)

    def add_attention_backend(self, backend: AttentionBackend) -> None:
        register_attention_backend(backend)

    def add_kv_connector(self, name: str, connector_class: str) -> None:
        """Lets `kv_transfer_config` name a `KVConnector`, by its import path."""
        register_connector(name, connector_class)

    def add_options(self, options: type[Options], apply: Callable[[Options], Mapping[str, Any]]) -> None:
        """Makes each field of a `@config` class a keyword, a flag and a YAML key.

        `apply` turns their values into engine options, which fill what the user left unset.
        """
        self.options[options] = apply


_loaded: dict[tuple[str, str], Plugin] = {}


@functools.cache
def _installed(search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Reads every distribution's metadata, so the answer is kept for as long as sys.path stays the same."""
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def load_plugins() -> list[Plugin]:
    """The installed plugins that COMPILED_LLM_PLUGINS allows. Each entry point runs once in a process."""
    installed = _installed(tuple(sys.path))
    allowed = os.environ.get("COMPILED_LLM_PLUGINS")
    plugins = []
    for name in sorted(installed if allowed is None else set(to_items(allowed))):
        if name not in installed:
            raise ConfigError(
                f"COMPILED_LLM_PLUGINS: no plugin {name!r} is installed{suggest(name, installed)}"
            )
        key = name, installed[name].value
        if key not in _loaded:
            plugin = Plugin(name)
            try:
                installed[name].load()(plugin)
            except Exception as error:
                raise ConfigError(
                    f"the plugin {name} failed to load ({type(error).__name__}: {error}); "
                    "uninstall it, or list the plugins to load in COMPILED_LLM_PLUGINS"
                ) from error
            _loaded[key] = plugin
        plugins.append(_loaded[key])
    return plugins
