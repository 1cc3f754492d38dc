"""Starts a second runner, with the user's arguments and a few more."""

import contextlib
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compilation.config import CompilationConfig
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.flags import flag
from compiled_llm.config.resolve import resolve
from compiled_llm.config.schema import leaves
from compiled_llm.plugins import load_plugins
from compiled_llm.verify.cases import Text, blocks_per_table
from compiled_llm.verify.comparison import Comparison
from model_executor.runner.startup import build_runner

# Values by the options' own names, such as "backend" or "fuse_silu_mul".
Changes = Mapping[str, Any]

_PATHS = {field.name: path for path, field in leaves(CompilationConfig)}


class Trial(NamedTuple):
    comparison: Comparison
    config: CompilationConfig


def as_flags(changes: Changes) -> str:
    def spelled(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(value) or "[]"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return " ".join(
        f"{f'-cc.{_PATHS[name]}' if name in _PATHS else flag(name)}={shlex.quote(spelled(value))}"
        for name, value in changes.items()
    )


@contextlib.contextmanager
def trial(args: EngineArgs, changes: Changes, texts: Sequence[Text], block_size: int) -> Iterator[Trial]:
    settings = args.explicit_settings()
    given = {
        f"compilation_config.{_PATHS[name]}" if name in _PATHS else name: x for name, x in changes.items()
    }
    settings.add({**given, "block_size": block_size}, "verify")
    with _quiet("compiled_llm.config"):  # it would warn of options that the user never combined
        resolve(settings, load_plugins(), serving=args.serving)
    forced = {"num_gpu_blocks_override": blocks_per_table(texts), "debug_dump_path": None}
    if "custom_passes" in changes:  # resolution adds those of plugins again
        forced["custom_passes"] = changes["custom_passes"]
    for name, value in forced.items():
        settings.override(name, value, "verify")
    config = settings.build(EngineConfig)
    with contextlib.closing(build_runner(config.runner_config())) as runner:
        yield Trial(Comparison(runner, texts), config.compilation_config)


@contextlib.contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
