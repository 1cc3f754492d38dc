"""compiled-llm config"""

import argparse
import json

from compilation.option_types import to_json
from compilation.options import MASK, options_of
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import AsyncEngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments
from compiled_llm.config.schema import leaves
from compiled_llm.plugins import load_plugins

_VALUE_WIDTH = 26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the config alone, as JSON.")
    add_engine_arguments(parser, AsyncEngineArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.config.resolve import resolve

    settings = read_engine_arguments(namespace, AsyncEngineArgs).explicit_settings()
    of_server = {name for each in AsyncEngineArgs.extra_configs for name in options_of(each)}
    # A server has defaults of its own, and only its options tell that one is meant.
    serving = any(map(settings.is_explicit, of_server))
    resolve(settings, load_plugins(), serving=serving)
    config = settings.build(EngineConfig)
    if namespace.json:
        print(json.dumps(config.to_dict(), indent=2))
        return
    paths = {field.name: path for path, field in leaves(EngineConfig)}
    width = max(map(len, paths.values()))
    for name, field in settings.schema.options.items():
        if name in of_server and not serving:
            continue
        value = MASK if field.metadata.get("secret") and settings[name] else to_json(settings[name])
        shown = value if isinstance(value, str) else json.dumps(value)
        print(f"{paths.get(name, name):<{width}}  {shown:<{_VALUE_WIDTH}}  ({settings.source(name)})")
