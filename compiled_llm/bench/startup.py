"""compiled-llm bench startup: process start to first token."""

import argparse
import functools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.alternation import ROW_COLUMNS, Row, summarise, take_turns
from compiled_llm.bench.report import facts_of, print_report
from model_executor.checkpoint import Checkpoint
from model_executor.models.registry import read_spec

_PROMPT = "The capital of France is"
_TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt").to(device)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(device)
print(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item(), flush=True)
"""


def run(namespace: argparse.Namespace) -> None:
    if namespace.rounds < 1:
        raise ValueError(f"--rounds must be at least 1; got {namespace.rounds}")
    model = namespace.model
    with CompiledLLM(model, optimization_level=0) as llm:  # downloads it
        config = llm.config
    ours, rounds = _command([model, *shlex.split(namespace.engine_flags)]), range(namespace.rounds)
    rows = _time_starts(model, ours, namespace.also, rounds)
    if namespace.layers:
        rows += _time_layers(ours, len(read_spec(Checkpoint(model)).layers), rounds)
    print_report({**facts_of(config), "rows": rows}, namespace.json, rows=ROW_COLUMNS)


def _command(model_and_flags: Sequence[str]) -> list[str]:
    request = ["--prompt", _PROMPT, "--max-tokens", "1", "--temperature", "0", "--json"]
    return [sys.executable, "-m", "compiled_llm", "generate", *model_and_flags, *request]


def _time_starts(model: str, ours: Sequence[str], others: Sequence[str], rounds: range) -> list[Row]:
    commands = {
        "Transformers": [sys.executable, "-c", _TRANSFORMERS, model, _PROMPT],
        "import torch": [sys.executable, "-c", "import torch; print(flush=True)"],
        "warm": ours,
        **{other: _command(shlex.split(other)) for other in others},
    }
    starts: dict[str, Callable[[int], float]] = {}
    for name, command in commands.items():
        # Downloads, and fills the compile cache and the page cache.
        _until_output(command, HF_HUB_OFFLINE=os.environ.get("HF_HUB_OFFLINE", "0"))
        starts[name] = functools.partial(lambda command, _: _until_output(command), command)
    times = take_turns("startup", {**starts, "cold": lambda _: _cold(ours)}, rounds)
    comparisons = {
        "startup": ["Transformers", "import torch", "warm", "cold"],
        "warm start": ["import torch", "warm"],
        "other models": ["warm", *others] if others else [],
    }
    return [
        row for title, names in comparisons.items() for row in summarise(title, {x: times[x] for x in names})
    ]


def _time_layers(ours: Sequence[str], layers: int, rounds: range) -> list[Row]:
    """Starts cold with random weights, at the model's number of `layers` and at twice that."""
    dummy = [*ours, "--load-format", "dummy", "--hf-overrides"]
    starts = {
        f"cold, {layers} layers": lambda _: _cold([*dummy, f'{{"num_hidden_layers": {layers}}}']),
        f"cold, {2 * layers} layers": lambda _: _cold([*dummy, f'{{"num_hidden_layers": {2 * layers}}}']),
    }
    return summarise("layers", take_turns("layers", starts, rounds))


def _cold(command: Sequence[str]) -> float:
    """Inductor keeps some of its files in the temporary folder whatever its cache is set to."""
    with tempfile.TemporaryDirectory() as empty:
        names = ("COMPILED_LLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")
        return _until_output(command, **dict.fromkeys(names, empty))


def _until_output(command: Sequence[str], **variables: str) -> float:
    # Offline, so that nobody's time holds a request to the Hub.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **variables}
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
