"""The environment variables that the engine reads."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any, Literal

from compilation.cache.temporary_root import temporary_root
from compilation.errors import ConfigError, suggest
from compilation.option_types import Mismatch, convert, describe

logger = logging.getLogger(__name__)

PREFIX = "COMPILED_LLM_"
VARIABLES = {
    "COMPILED_LLM_API_KEY": "The server's keys, one a line, unless `api_key` is set. `ps` shows none.",
    "COMPILED_LLM_CACHE_ROOT": "Folder of the compile cache, unless `cache_dir` is set.",
    "COMPILED_LLM_DISABLE_COMPILE_CACHE": "1 turns the compile cache off.",
    "COMPILED_LLM_DEBUG_DUMP_PATH": "Overrides `debug_dump_path`.",
    "COMPILED_LLM_LOGGING_LEVEL": "DEBUG, INFO (the default), WARNING, ERROR or CRITICAL.",
    "COMPILED_LLM_NODE_KEY": "The secret that a replica's nodes share, under `nnodes`.",
    "COMPILED_LLM_PLUGINS": "Comma-separated names of the only plugins to load; empty for none.",
    "TORCH_COMPILE_DISABLE": "1 forces compilation mode 0.",
}
# What else decides how a rank finds, compiles or runs the model.
_RANK_PREFIXES = (PREFIX, "HF_", "NCCL_", "GLOO_", "TORCH_", "TORCHINDUCTOR_", "TRITON_")
# The key is the server's alone, and each machine has interfaces of its own.
_NOT_FOR_RANKS = ("COMPILED_LLM_API_KEY", "COMPILED_LLM_NODE_KEY", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def for_ranks() -> dict[str, str]:
    """The variables that follow the engine to ranks on a cluster."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_RANK_PREFIXES) and name not in _NOT_FOR_RANKS
    }


def read(name: str, kind: Any) -> Any:
    """The variable as a `kind`, or None if it is unset or empty."""
    text = os.environ.get(name)
    try:
        return convert(kind, text) if text else None
    except Mismatch:
        raise ConfigError(f"{name} must be {describe(kind)}; got {text!r}") from None


def logging_level() -> str | None:
    return read("COMPILED_LLM_LOGGING_LEVEL", Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"])


def default_cache_dir() -> str:
    """The folder of the compile cache when `cache_dir` is unset."""
    if root := read("COMPILED_LLM_CACHE_ROOT", str):
        return os.path.expanduser(root)
    import platformdirs  # here, so that --help need not wait for it

    with contextlib.suppress(RuntimeError):  # the user has no home
        folder = platformdirs.user_cache_path("compiled-llm")
        # One that exists may be read-only, as in an image that was built with it.
        if folder.is_absolute() and (os.path.isdir(folder) or _can_be_made(folder)):
            return str(folder)
    return str(temporary_root(os.environ.get("TMPDIR") or "/tmp"))


def _can_be_made(folder: Path) -> bool:
    nearest = next(filter(os.path.exists, folder.parents))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def validate(*, fail: bool) -> None:
    """Reports variables with our prefix that nothing reads. Values are left out, as they may be secrets."""
    for name in sorted(os.environ):
        if name.startswith(PREFIX) and name not in VARIABLES:
            message = f"unknown environment variable {name}{suggest(name, VARIABLES, PREFIX)}"
            if fail:
                raise ConfigError(message)
            logger.warning(message)
