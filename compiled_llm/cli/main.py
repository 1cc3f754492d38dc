"""Picks the subcommand, and turns a user's mistake into one message and exit status 2."""

import contextlib
import errno
import importlib
import io
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from compilation.cache.workshop import clean_up_and_die
from compilation.errors import suggest
from compilation.report import process_launch
from compiled_llm.config.logs import configure_logging
from compiled_llm.config.parser import Parser

logger = logging.getLogger(__name__)

PROGRAM = "compiled-llm"
# Each is a module of this package with `add_arguments(parser)` and `run(namespace)`. It is imported only
# when chosen, and must itself leave torch until `run`, so that --help is quick. `run` may return an
# exit status.
COMMANDS = {
    "generate": "Complete prompts given as flags, in a file or on stdin.",
    "chat": "Chat with a model in the terminal.",
    "serve": "Serve a model over HTTP, with OpenAI's and Anthropic's APIs.",
    "run-batch": "Answer a file of requests in OpenAI's batch format.",
    "check": "Say whether a model will run, in how much memory and what will be slow, without its weights.",
    "config": "Print the resolved settings and where each came from, without loading weights.",
    "compile": "Fill the compile cache ahead of time.",
    "verify": "Compare the engine with eager PyTorch at every step size, and find the cause of a mismatch.",
    "explain": "Show what the compiler did, and where a step's time goes, on one HTML page.",
    "cache": "List, prune or clear the compile cache.",
    "bench": "Time the engine: against its peers, level by level, at start-up, or as a server.",
}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # The process is ours.
        process_launch.append(time.perf_counter() - time.process_time())
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, clean_up_and_die)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, whatever the locale can show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _flushing_stdout():
            configure_logging()
            return _run(sys.argv[1:] if argv is None else argv)
    except ValueError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has gone, as `head` does.
        return 141
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        return _fail(f"cannot write {error.filename or 'the output'}: {error.strerror}")


def _fail(message: str) -> int:
    logger.debug("the error was raised here", exc_info=True)
    print(f"{PROGRAM}: error: {message}", file=sys.stderr)
    return 2


@contextlib.contextmanager
def _flushing_stdout() -> Iterator[None]:
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _run(argv: Sequence[str]) -> int:
    name = argv[0] if argv else ""
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<11}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: {PROGRAM} COMMAND MODEL [flags]\n       {PROGRAM} --version\n\ncommands:\n{listing}")
        print(f"\n`{PROGRAM} COMMAND --help` lists the flags of a command.")
    elif name == "--version":
        from importlib.metadata import version

        print(version(PROGRAM))
    elif name in COMMANDS:
        command = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
        parser = Parser(prog=f"{PROGRAM} {name}", description=COMMANDS[name], allow_abbrev=False)
        command.add_arguments(parser)
        return command.run(parser.parse_strictly(argv[1:])) or 0
    else:
        got = f"; got {name!r}{suggest(name, COMMANDS)}" if name else ""
        raise ValueError(f"start with a command, one of {', '.join(COMMANDS)}{got}")
    return 0
