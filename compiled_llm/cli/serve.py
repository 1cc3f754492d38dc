"""compiled-llm serve"""

import argparse

from compiled_llm.cli.parser import add_engine_arguments, read_engine_arguments
from compiled_llm.config import ServerConfig
from compiled_llm.engine_args import AsyncEngineArgs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, AsyncEngineArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.server.launch import listen, serve

    args = read_engine_arguments(namespace, AsyncEngineArgs)
    options = args.build(ServerConfig)
    # The port comes first, so that a busy one shows before the model is compiled.
    with listen(options.host, options.port) as listener:
        serve(args, listener)
