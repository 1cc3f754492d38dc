"""The engines that can be timed. Each takes requests and returns seconds, or None if it cannot run them."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.alternation import Contender
from compiled_llm.bench.peers import checked_output
from compiled_llm.bench.workloads import Request
from compiled_llm.config.engine import EngineConfig
from compiled_llm.requests.lora_request import LoRARequest
from compiled_llm.requests.sampling_params import SamplingParams
from model_executor.checkpoint import Checkpoint
from model_executor.runner.runner import ModelRunner

# Ends by itself if the benchmark is killed.
_BUSY_LOOP = """
import os
parent = os.getppid()
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


def engine(
    llm: CompiledLLM, adapters: Sequence[LoRARequest] = (), use_tqdm: bool = False, **sampling: Any
) -> Callable[[list[Request]], float]:
    """Greedy, unless `sampling` says otherwise. Neighbouring requests get different `adapters`."""
    sampling = {"temperature": 0.0, "ignore_eos": True, **sampling}

    def run(requests: list[Request]) -> float:
        # An output that the limit cuts short would be timed as if it were whole.
        longest = max(len(request.prompt) + request.output_tokens for request in requests)
        if longest > (limit := llm.config.model_config.max_model_len or longest):
            raise ValueError(
                f"a request of this benchmark has {longest} tokens, but max_model_len is {limit}"
            )
        prompts: Any = [{"prompt_token_ids": request.prompt} for request in requests]
        params = [SamplingParams(max_tokens=request.output_tokens, **sampling) for request in requests]
        loras = [adapters[index % len(adapters)] for index in range(len(requests))] if adapters else None
        llm.reset_prefix_cache()  # contenders in one round get the same prompts
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=use_tqdm, lora_request=loras)
        seconds = time.perf_counter() - start
        assert [len(output.outputs[0].token_ids) for output in outputs] == [r.output_tokens for r in requests]
        return seconds

    return run


def seconds_of(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def vocab_size(llm: CompiledLLM) -> int:
    return llm.engine.runner.vocab_size


def local_runner(llm: CompiledLLM) -> ModelRunner | None:
    """None if the model is in other processes."""
    runner = llm.engine.runner
    return runner if isinstance(runner, ModelRunner) else None


def checkpoint_of(config: EngineConfig) -> Checkpoint:
    model = config.model_config
    return Checkpoint(model.model, model.revision, config.load_config.download_dir, model.hf_token)


def beside_a_busy_core(contender: Contender) -> Contender:
    """Another process spins on one of our cores, during this contender's turns only."""

    def run(requests: list[Request]) -> float | None:
        with subprocess.Popen([sys.executable, "-I", "-S", "-c", _BUSY_LOOP], stdout=subprocess.PIPE) as busy:
            try:
                assert busy.stdout is not None
                if not busy.stdout.readline():
                    raise ValueError("the busy process did not start; its error is above")
                return contender(requests)
            finally:
                busy.kill()

    return run


def transformers(model: Any) -> Contender:
    """One left-padded batch, which runs until its longest output is done."""

    def run(requests: list[Request]) -> float:
        width, steps = max(len(r.prompt) for r in requests), max(r.output_tokens for r in requests)
        ids = torch.tensor([[-1] * (width - len(r.prompt)) + r.prompt for r in requests], device=model.device)
        start = time.perf_counter()
        options = {"do_sample": False, "min_new_tokens": steps, "max_new_tokens": steps, "pad_token_id": 0}
        model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options).cpu()
        return time.perf_counter() - start

    return run


def llama_cpp(peers: Path, gguf: Path, threads: int) -> Contender:
    """Its batched benchmark takes requests of one length, draws its own tokens, and times no sampling."""
    # Which setting of flash attention is faster depends on the workload, whose first round tries both.
    settings: dict[tuple[int, int, int], list[str]] = {}

    def run(requests: list[Request]) -> float | None:
        lengths = {(len(request.prompt), request.output_tokens) for request in requests}
        if len(lengths) > 1:
            return None
        ((prompt, output),) = lengths
        command: list[object] = [peers / "llama-batched-bench", "-m", gguf, "-t", threads, "-tb", threads]
        # The first output token comes from the prompt's own pass.
        command += ["-npp", prompt, "-ntg", output - 1, "-npl", len(requests)]
        command += ["-c", len(requests) * (prompt + output), "--output-format", "jsonl", "-fa"]
        workload = (len(requests), prompt, output)
        # A rate over zero tokens is printed as a bare nan, which is not JSON.
        seconds, faster = min(
            (float(re.findall(r'"t": ([\d.]+)', checked_output([*command, setting]))[-1]), setting)
            for setting in settings.get(workload, ["on", "off"])
        )
        settings[workload] = [faster]
        return seconds

    return run


def openvino(peers: Path, gguf: Path, threads: int, setting: str, stack: contextlib.ExitStack) -> Contender:
    """In the peers' own environment, which this process talks to over pipes."""
    script = Path(__file__).with_name("openvino_worker.py")
    command: list[str | Path] = [peers / "venv/bin/python", "-I", script, gguf, str(threads), setting]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(worker)

    def run(requests: list[Request]) -> float:
        assert worker.stdin is not None and worker.stdout is not None
        print(json.dumps(requests), file=worker.stdin, flush=True)
        for line in worker.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise ValueError("OpenVINO GenAI stopped; its error is above")

    return run
