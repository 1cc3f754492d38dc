"""Has another process put a new tokenizer into the compile cache, while this one imports torch.

Each of the two takes seconds, and a first start can do nothing else until both are done.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compilation.cache.store import CompileCache
from compilation.cache.workshop import run_in
from compilation.config import CompilationConfig
from compilation.errors import CompilationError
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.resolve_compilation import resolve_folders
from compiled_llm.plugins import load_plugins
from compiled_llm.tokenizer import TokenizerFiles
from model_executor.checkpoint import Checkpoint

# Transformers would import torch if it could. Where the config or the tokenizer then fails, the engine's own
# process does the work, as it does after any other failure here.
_EXTRACT = """
import json, pathlib, sys
sys.path[:], source, hub_name, folder = json.loads(sys.argv[1])
sys.modules["torch"] = None
from transformers import AutoConfig
from compiled_llm.tokenizer import TokenizerFiles
AutoConfig.from_pretrained(source, trust_remote_code=False)
files = TokenizerFiles(source)
files.hub_name = hub_name
files.extract_into(pathlib.Path(folder))
"""


@contextlib.contextmanager
def tokenizer_extracted_meanwhile(args: EngineArgs) -> Iterator[bool]:
    """Tells whether there is one to extract. Leaving waits for it."""
    found = None
    if not {"torch", "transformers"} & sys.modules.keys():
        with contextlib.suppress(ValueError):  # It is raised again, in its turn.
            found = _uncached_tokenizer(args)
    if found is None:
        yield False
        return
    files, cache = found

    def build(folder: Path) -> None:
        job = [sys.path, str(files.checkpoint.folder), files.hub_name, str(folder)]
        run_in(
            folder, [sys.executable, "-P", "-c", _EXTRACT, json.dumps(job, default=str)]
        ).check_returncode()

    with ThreadPoolExecutor(1) as background:
        background.submit(cache.fetch, "tokenizer", files.cache_factors(), build, lambda _: None)
        try:
            yield True
        except BaseException:
            cache.abandon()
            raise


def build_launcher(config: EngineConfig) -> None:
    """Fills the wait for the tokenizer. No kernel can run without it, not even those that pack weights."""
    from compilation.native.launch import Launcher  # Imports torch.

    if config.kernel_config.kernel_backend == "cpu":
        with contextlib.suppress(CompilationError):  # It is raised again, in its turn.
            Launcher.of(CompileCache(config.compilation_config, announce=False))


def _uncached_tokenizer(args: EngineArgs) -> tuple[TokenizerFiles, CompileCache] | None:
    """Only a downloaded model's own. A plugin that registers a tokenizer has imported Transformers."""
    settings = args.explicit_settings()
    resolve_folders(settings)
    name, others = settings["model"], ("tokenizer", "tokenizer_revision", "skip_tokenizer_init")
    if not (isinstance(name, str) and settings["enable_cache"]) or any(settings[each] for each in others):
        return None
    source = name, settings["revision"], settings["download_dir"], settings["hf_token"]
    if not (checkpoint := Checkpoint(*source)).is_downloaded or checkpoint.gguf_files:
        return None
    load_plugins()
    files, cache = TokenizerFiles(*source), CompileCache(settings.build(CompilationConfig), announce=False)
    place = None if "transformers" in sys.modules else cache.place("tokenizer", files.cache_factors())
    return (files, cache) if place and not os.path.exists(place.entry.folder) else None
