"""compiled-llm serve"""

import argparse

from compiled_llm.config.engine_args import AsyncEngineArgs
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments
from compiled_llm.config.seeds import ensure_seed
from compiled_llm.config.server import ServerConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, AsyncEngineArgs)


def run(namespace: argparse.Namespace) -> int:
    args = read_engine_arguments(namespace, AsyncEngineArgs)
    options = args.build(ServerConfig)
    if options.headless:
        from compiled_llm.executor.headless import run_headless

        return run_headless(args.build(ParallelConfig), args.explicit_settings()["device"])

    from compiled_llm.cli.service import running_service
    from compiled_llm.server.launch import listen, serve

    # The port comes first, so that a busy one shows before the model is compiled.
    with listen(options.host, options.port) as listener:
        ensure_seed(args)
        serve(options, running_service(args), listener)
    return 0
