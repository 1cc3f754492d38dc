"""Derives command-line flags from the options' types."""

import argparse
import inspect
from collections.abc import Sequence
from dataclasses import MISSING
from typing import Any, get_args, get_origin

from compilation.config import CompilationConfig
from compilation.errors import ConfigError
from compilation.option_types import alternatives, choices, to_items, to_json
from compilation.options import Field, check_value, default_of
from compiled_llm.config.dotted_flags import accept_dotted_flags, takes_json
from compiled_llm.config.schema import Schema, is_switch, leaves, merge, negations, short_names
from compiled_llm.config.settings import given_fields

_METAVARS = {int: "N", float: "X"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spellings(field: Field) -> list[str]:
    """The flags of an option, as help shows them."""
    return [*(f"-{name}" for name in short_names(field)), *map(flag, (field.name, *negations(field)))]


def help_text(field: Field) -> str:
    """The declared help, with the default unless that is empty or filled in later."""
    default = default_of(field)
    if default is None or default is MISSING or takes_json(field) or default == []:
        return field.metadata["help"]
    shown = str(default).lower() if isinstance(default, bool) else to_json(default)
    return f"{field.metadata['help']} Default: {shown}."


def add_flags(parser: argparse.ArgumentParser, schema: Schema, first: Sequence[type] = ()) -> None:
    """Adds a group of flags for each config, those in `first` at the top. A flag not given is None."""
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file whose keys are long flag names. Flags win."
    )
    for config in sorted(schema.groups, key=lambda config: config not in first):
        description = inspect.getdoc(config) or ""
        if config is CompilationConfig:
            description += f" Keys of -cc: {', '.join(path for path, _ in leaves(config))}."
        group = parser.add_argument_group(config.__name__, description)
        for field in schema.groups[config]:
            group.add_argument(
                *spellings(field),
                dest=field.name,
                action=_SetOption,
                field=field,
                help=help_text(field).replace("%", "%%"),
                **_shape(field),
            )
    accept_dotted_flags(parser, schema)


def _shape(field: Field) -> dict[str, Any]:
    kind = alternatives(field.type)[0]
    if is_switch(field):
        return {"nargs": 0}
    if takes_json(field):
        return {"metavar": "JSON"}
    if each := field.metadata["several"]:
        return {"nargs": "+", "metavar": each}
    if get_origin(kind) is list and get_args(kind) != (str,):
        return {"nargs": "+", "metavar": "N"}
    if names := choices(kind):
        return {"metavar": "{" + ",".join(names) + "}"}
    return {"metavar": _METAVARS.get(kind, field.name.rsplit("_", 1)[-1].upper())}


class _SetOption(argparse.Action):
    def __init__(self, field: Field, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.field = field

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        try:
            value = self._read(values, option_string, getattr(namespace, self.dest))
        except ConfigError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, value)
        if self.field.metadata["several"] and len(values) > 1 and hasattr(namespace, "maybe_model"):
            namespace.maybe_model = self.dest, len(value) - 1

    def _read(self, text: Any, spelling: str | None, earlier: Any) -> Any:
        field = self.field
        if is_switch(field):
            return spelling not in [flag(name) for name in negations(field)]
        if takes_json(field):
            return merge(earlier, given_fields(field, text))
        if field.metadata["several"]:
            return [*(earlier or ()), *text]
        if self.nargs == "+":
            return check_value(field, to_items(",".join(text)) if "[" not in text[0] else " ".join(text))
        if get_origin(alternatives(field.type)[0]) is list:
            # Strings may hold commas and would swallow a positional argument, so the flag is repeated.
            return [*(earlier or ()), text]
        value = check_value(field, text)
        # `auto` reads as None, but must still win over the config file.
        return text if value is None else value
