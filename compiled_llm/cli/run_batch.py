"""compiled-llm run-batch"""

import argparse
import logging
from collections import Counter
from contextlib import closing
from pathlib import Path

from compilation.options import config, option
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.seeds import derived_seed, ensure_seed
from compiled_llm.config.server import FrontendConfig

logger = logging.getLogger(__name__)


@config
class BatchOptions:
    """The files, both JSON Lines."""

    input_file: str | None = option(None, "The requests.", aliases=("i",))
    output_file: str | None = option(None, "The results, as they finish.", aliases=("o",))
    resume: bool = option(False, "Run only the lines that the output does not answer yet.")


class BatchArgs(EngineArgs):
    extra_configs = (BatchOptions, FrontendConfig)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, BatchArgs)


def run(namespace: argparse.Namespace) -> None:
    import asyncio

    from compiled_llm.api.step_thread import EngineDeadError
    from compiled_llm.cli.service import running_service
    from compiled_llm.server.batch import run_batch
    from compiled_llm.server.batch_files import open_input, read_lines
    from compiled_llm.server.batch_results import Results

    args = read_engine_arguments(namespace, BatchArgs)
    silence_stats(args)
    options, max_length = args.build(BatchOptions), args.build(FrontendConfig).max_request_bytes
    if options.input_file is None or options.output_file is None:
        raise ValueError("name the requests with -i FILE and the results with -o FILE")
    source, target = Path(options.input_file).expanduser(), Path(options.output_file).expanduser()
    if source.resolve() == target.resolve():
        raise ValueError(f"{source} is both the input and the output")

    with open_input(source) as file, closing(Results(target, options.resume)) as results:
        total = None
        if file.seekable():
            # This pass also finds out, before anything is written, if the output is that of another input.
            answered = Counter(map(results.has, read_lines(file, max_length)))
            total = answered.total()
            file.seek(0)
            if not answered[False]:
                results.warn_of_unchecked()
                logger.info("Nothing to do: %s has %d requests, and none lacks a result.", source, total)
                return
        seed = ensure_seed(args)
        # Lines with several prompts draw from the engine, which must not start over when a batch resumes.
        args.seed = derived_seed(seed, results.progress_hash())
        with running_service(args) as service:
            try:
                counts = asyncio.run(run_batch(service, read_lines(file, max_length), results, total, seed))
            except EngineDeadError as error:
                raise SystemExit(f"{error}; --resume continues the batch") from None
        results.warn_of_unchecked()
    level = logging.WARNING if counts["failed"] else logging.INFO
    summary = ", ".join(f"{counts[kind]} {kind}" for kind in ("answered", "failed", "skipped"))
    logger.log(level, "Lines: %s. The results are in %s.", summary, target)
