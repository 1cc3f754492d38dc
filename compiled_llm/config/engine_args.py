"""The one way in for Python keywords, command-line flags and a YAML file."""

import argparse
import copy
import dataclasses
import os
from typing import Any, ClassVar, Self, TypeVar

from compilation.config import CompilationConfig
from compilation.options import MASK
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.flags import add_flags
from compiled_llm.config.logs import configure_logging
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.schema import Schema
from compiled_llm.config.server import FrontendConfig, ServerConfig
from compiled_llm.config.settings import Settings
from compiled_llm.plugins import load_plugins

T = TypeVar("T")

# Being a dataclass keeps `LLM(**dataclasses.asdict(engine_args))` working.
_Fields: Any = dataclasses.make_dataclass(
    "_Fields", ["config", *Schema().keywords], init=False, repr=False, eq=False
)


class EngineArgs(_Fields):
    """Takes every option in docs/configuration.md as a keyword, and `config`, the path of a YAML file.

    Each option is an attribute that holds what was passed, or None.
    """

    # Kept out of vars(self), which holds options only.
    __slots__ = ("_files", "_source")
    # Configs whose options a subclass takes beside the engine's; `build` returns them.
    extra_configs: ClassVar[tuple[type, ...]] = ()
    serving: ClassVar[bool] = False

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._source = "keyword"
        self._files: dict[str, dict[str, Any]] = {}
        self.__dict__.update(dict.fromkeys(["config", *self.schema().keywords]), model=model, **options)
        self.explicit_settings().build(CompilationConfig)

    @classmethod
    def schema(cls) -> Schema:
        return Schema(
            [*cls.extra_configs, *(options for plugin in load_plugins() for options in plugin.options)]
        )

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_flags(parser, cls.schema(), first=cls.extra_configs)
        return parser

    @classmethod
    def from_cli_args(cls, namespace: argparse.Namespace) -> Self:
        args = cls(**{name: getattr(namespace, name, None) for name in ["config", *cls.schema().flags]})
        args._source = "flag"
        return args

    def explicit_settings(self) -> Settings:
        """What the user set, checked: the keywords or flags, over the file."""
        settings = Settings(self.schema())
        options = dict(vars(self))
        if (path := options.pop("config")) is not None:
            settings.add(self._read_file(str(path)), str(path))
        settings.add(options, self._source)
        return settings

    def _read_file(self, path: str) -> dict[str, Any]:
        # Imported here and in `resolve`, so that --help waits for neither YAML nor the model code.
        from compiled_llm.config.config_file import read_config_file

        # Read once, since the file may be a pipe.
        if path not in self._files:
            self._files[path] = read_config_file(path)
        return self._files[path]

    def resolve(self) -> Settings:
        """The final value of every option, and where it came from."""
        from compiled_llm.config.resolve import resolve

        configure_logging()
        settings = self.explicit_settings()
        resolve(settings, load_plugins(), serving=self.serving)
        return settings

    def create_engine_config(self) -> EngineConfig:
        return self.resolve().build(EngineConfig)

    def build(self, extra_config: type[T]) -> T:
        """One of `extra_configs`, with the values that were set."""
        return self.explicit_settings().build(extra_config)

    def eager_fallback(self) -> Self | None:
        """The same arguments at -O0, or None if the user asked for something that needs a compiler."""
        settings = self.explicit_settings()
        tuned = any(
            settings.is_explicit(name) and settings[name].lower() != "reference"
            for name in ("kernel_backend", "attention_backend")
        )
        compiled = any(
            settings.is_explicit(name) and settings[name] > 0 for name in ("optimization_level", "mode")
        )
        # The other nodes have left by the time that a start has failed.
        if (
            tuned
            or compiled
            or settings.build(ParallelConfig).nodes_per_replica > 1
            or settings.build(CompilationConfig).enabled_custom_ops()
        ):
            return None
        fallback = copy.copy(self)
        fallback.optimization_level = 0
        return fallback

    def __repr__(self) -> str:
        settings = self.explicit_settings()
        shown = (
            f"{name}={MASK if field.metadata.get('secret') else repr(settings[name])}"
            for name, field in settings.schema.options.items()
            if settings.is_explicit(name)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class AsyncEngineArgs(EngineArgs):
    """For a server: smaller default steps on a GPU, and the options of ServerConfig and FrontendConfig."""

    extra_configs: ClassVar[tuple[type, ...]] = (ServerConfig, FrontendConfig)
    serving = True
