"""What the subcommands share: a parser with short errors, and the model and engine flags."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING
from typing import Any, NoReturn, TypeVar

from compilation.errors import suggest
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.schema import explain_missing
from compiled_llm.config.vllm_options import SWITCHES, UNSUPPORTED, is_harmless

Args = TypeVar("Args", bound=EngineArgs)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def print_help(self, file: Any = None) -> None:
        # argparse's own would hide a full disk.
        print(self.format_help(), end="", file=file, flush=True)

    def parse_strictly(self, args: Sequence[str]) -> argparse.Namespace:
        namespace, unknown = self.parse_known_args(list(self._without_harmless(args)))
        for flag in (arg.partition("=")[0] for arg in unknown if arg.startswith("-")):
            name = flag.lstrip("-").partition(".")[0].replace("_", "-")
            known = [spelling for action in self._actions for spelling in action.option_strings]
            if flag.partition(".")[0] in known:
                self.error(f"{flag}: --{name} takes a plain value, not dotted keys")
            self.error(explain_missing(name) or f"unknown flag {flag}{suggest(name, known, '--')}")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}; see `{self.prog} --help`")
        return namespace

    def _without_harmless(self, args: Sequence[str]) -> Iterator[str]:
        """Drops the flags of vLLM that ask for what happens anyway, with their values."""
        remaining = iter(args)
        for arg in remaining:
            flag, has_value, text = arg.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            switch = name.removeprefix("no_")
            if arg == "--":
                yield from (arg, *remaining)
            elif not flag.startswith("--") or flag in self._option_string_actions:
                yield arg
            elif switch in SWITCHES and not has_value:
                yield from () if is_harmless(switch, switch == name) else [f"--{switch.replace('_', '-')}"]
            elif name in UNSUPPORTED:
                yield from () if is_harmless(name, text if has_value else next(remaining, None)) else [flag]
            else:
                yield arg


def add_engine_arguments(parser: argparse.ArgumentParser, args_class: type[EngineArgs] = EngineArgs) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model MODEL.")
    # Where a flag that takes several values put its last one, as in `--api-key KEY MODEL`.
    parser.set_defaults(maybe_model=None)
    args_class.add_cli_args(parser)


def read_engine_arguments(namespace: argparse.Namespace, args_class: type[Args]) -> Args:
    if namespace.model_argument is not None:
        if namespace.model not in (None, namespace.model_argument):
            raise ValueError(f"two models are given: {namespace.model_argument!r} and {namespace.model!r}")
        namespace.model = namespace.model_argument
    args = args_class.from_cli_args(namespace)
    if namespace.model_argument is None and namespace.maybe_model:
        name, index = namespace.maybe_model
        word, named = getattr(args, name)[index], args.explicit_settings()["model"]
        # Only what looks like a model replaces the one that a config file names.
        plausible = os.path.isdir(word) or re.fullmatch(r"[\w.-]+/[\w.-]+", word)
        if named in (MISSING, word) or (plausible and namespace.model is None):
            args.model = getattr(args, name).pop(index)
    if not args.explicit_settings().is_explicit("model"):
        raise ValueError("no model is given; name one on the Hugging Face hub, or a local folder")
    return args


def silence_stats(args: EngineArgs) -> None:
    """For a command that streams text, which a log line would break up. --no-disable-log-stats still wins."""
    if not args.explicit_settings().is_explicit("disable_log_stats"):
        args.disable_log_stats = True
