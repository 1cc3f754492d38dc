"""compiled-llm bench startup: process start to first token."""

import argparse
import functools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from compilation.progress import progress
from compiled_llm.bench.alternation import Row, print_rows, summarise

_PROMPT = "The capital of France is"
_TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt").to(device)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(device)
print(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item(), flush=True)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--engine-flags", default="", help="Flags for our starts, as one string: --engine-flags=-O1."
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="How often each start takes its turn. Default: 3."
    )
    parser.add_argument("--layers", action="store_true", help="Also start cold with twice the layers.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.explain import machine
    from model_executor.checkpoint import Checkpoint
    from model_executor.models.registry import read_spec

    if namespace.rounds < 1:
        raise ValueError(f"--rounds must be at least 1; got {namespace.rounds}")
    model = namespace.model
    with CompiledLLM(model, optimization_level=0) as llm:  # downloads it
        device = llm.config.device_config.device
    layers = len(read_spec(Checkpoint(model)).layers) if namespace.layers else None
    rows = _time_starts(model, shlex.split(namespace.engine_flags), namespace.rounds, layers)
    print_rows(rows, {"model": model, **machine.describe(device)}, namespace.json)


def _time_starts(model: str, flags: Sequence[str], rounds: int, layers: int | None) -> list[Row]:
    """Given the model's number of `layers`, also starts cold with random weights at that and twice that."""
    ours = [sys.executable, "-m", "compiled_llm", "generate", model, *flags]
    ours += ["--prompt", _PROMPT, "--max-tokens", "1", "--temperature", "0", "--json"]
    starts: dict[str, Callable[[], float]] = {
        "Transformers": lambda: _until_output([sys.executable, "-c", _TRANSFORMERS, model, _PROMPT]),
        "import torch": lambda: _until_output([sys.executable, "-c", "import torch; print(flush=True)"]),
        "warm": lambda: _until_output(ours),
    }
    for start in starts.values():  # fills the compile cache and the page cache
        start()
    groups = {"startup": {**starts, "cold": lambda: _cold(ours)}}
    if layers:
        dummy = [*ours, "--load-format", "dummy", "--hf-overrides"]
        groups["layers"] = {
            f"cold, {count} layers": functools.partial(_cold, [*dummy, f'{{"num_hidden_layers": {count}}}'])
            for count in (layers, 2 * layers)
        }
    rows = []
    for name, group in groups.items():
        times: dict[str, list[float]] = {contender: [] for contender in group}
        for _ in progress(range(rounds), name, "round"):
            for contender, start in group.items():
                times[contender].append(start())
        rows += summarise(name, times)
    return rows


def _cold(command: Sequence[str]) -> float:
    """Inductor keeps some of its files in the temporary folder whatever its cache is set to."""
    with tempfile.TemporaryDirectory() as empty:
        names = ("COMPILED_LLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")
        return _until_output(command, dict.fromkeys(names, empty))


def _until_output(command: Sequence[str], variables: Mapping[str, str] | None = None) -> float:
    # Offline, so that nobody's time holds a request to the Hub.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **(variables or {})}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout is not None
            process.stdout.readline()
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode:
            log.seek(0)
            raise ValueError(f"a timed process failed:\n{log.read()[-2000:]}")
    return seconds
