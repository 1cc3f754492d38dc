"""compiled-llm cache"""

import argparse
import contextlib
import json
import time

from compilation.cache.entry import Entry
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compiled_llm.config.environment import default_cache_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=["list", "prune", "clear"],
        help="prune removes the least recently used entries until the rest fit --max-bytes.",
    )
    parser.add_argument(
        "--cache-dir", help="Default: COMPILED_LLM_CACHE_ROOT, else the user's cache directory."
    )
    parser.add_argument(
        "--max-bytes", default=CompilationConfig().cache_max_bytes, help="Such as 500M. Default: 20G."
    )


def run(namespace: argparse.Namespace) -> None:
    folder = namespace.cache_dir or default_cache_dir()
    cache = CompileCache(CompilationConfig(cache_dir=folder, cache_max_bytes=namespace.max_bytes))
    if namespace.action == "list":
        for entry in cache.entries():
            with contextlib.suppress(FileNotFoundError):  # another process may be pruning
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used()))
                print(f"{entry.folder.name:<41} {entry.size() / 2**20:7.2f} MiB  {used}  {_described(entry)}")
    else:
        try:
            removed = cache.prune(cache.max_bytes if namespace.action == "prune" else -1)
        except OSError as error:
            raise ValueError(f"cannot remove entries from {folder}: {error}") from error
        print(f"Removed {len(removed)} entries.")
    print(f"{len(cache.entries())} entries in {folder}")


def _described(entry: Entry) -> str:
    factors = entry.factors()
    if not factors:
        return "damaged"
    keys = ("architecture.architecture", "architecture.hidden_size", "model.dtype", "device.device")
    with contextlib.suppress(KeyError, ValueError):
        if entry.kind == "weights":
            architecture, quantization = (
                json.loads(factors[key]) for key in ("architecture", "quantization")
            )
            return f"{architecture}, {quantization or 'as in its checkpoint'}"
        return "{} of width {}, dtype {}, on {}".format(*(json.loads(factors[key]) for key in keys))
    return ""
