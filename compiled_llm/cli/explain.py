"""compiled-llm explain"""

import argparse
import json
import logging

from compilation.dump import Dump
from compilation.option_types import expand_home
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="DIR", required=True, help="Folder for index.html, report.json and the dump."
    )
    add_engine_arguments(parser)
    parser.usage = "%(prog)s MODEL [flags] --output DIR"


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.explain.page import render_page
    from compiled_llm.explain.report import build_report
    from compiled_llm.explain.summary import summarize

    if not (folder := expand_home(namespace.output)):
        raise ValueError("--output is empty; name a folder")
    config = read_engine_arguments(namespace, EngineArgs).create_engine_config()
    config.parallel_config.require_in_process("explain")
    if config.compilation_config.debug_dump_path not in (None, folder):
        logger.warning("debug_dump_path has no effect, as explain writes its dump to --output")
    report, dump = build_report(config, folder), Dump(folder)
    dump.write("report.json", json.dumps(report, indent=1))
    page = dump.write("index.html", render_page(report))
    print(f"{summarize(report)}\n\nOpen {page}")
