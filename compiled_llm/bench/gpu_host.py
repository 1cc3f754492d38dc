"""compiled-llm bench gpu_host: what the host does in a decode step on a GPU. It needs no GPU.

The engine and the runner are the real ones, with the inputs and the sampler of CUDA. Their tensors are on the
CPU, and the decode graph, which holds all of the step's kernels, is left out.
"""

import contextlib
import dataclasses
import pickle
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilation.config import CUDAGraphMode
from compilation.graphs.dispatcher import Bucket, GraphDispatcher
from compilation.report import CompileReport
from compiled_llm.bench.options import BenchArgs, GpuHostOptions, RoundOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.config.engine import EngineConfig
from compiled_llm.engine.engine import Engine
from compiled_llm.engine.generation_config import load_generation_config
from compiled_llm.engine.overlapped import OverlappedScheduler
from compiled_llm.executor.step_changes import StepReceiver, StepSender
from compiled_llm.requests.sampling_params import SamplingParams
from compiled_llm.tokenizer import load_tokenizer
from model_executor.attention.backends import is_installed
from model_executor.control import SubmittedStep
from model_executor.layers.context import state_layout
from model_executor.runner.device_inputs import DeviceInputs
from model_executor.runner.graphs import Graphs
from model_executor.runner.heads import SamplingHead
from model_executor.runner.inputs import InputBuffers
from model_executor.runner.runner import ModelRunner
from model_executor.runner.signature import Signature
from model_executor.runner.startup import build_runner
from model_executor.sampling import Sampler
from model_executor.step import ScheduledSequence, Step, StepResult

_CPU = torch.device("cpu")
_SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
_SAMPLING: dict[str, dict[str, Any]] = {
    "sampled": _SAMPLED,
    "with penalties": {**_SAMPLED, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
}
_COLUMNS = {
    "context": "{context:d}",
    "sampling": "{sampling}",
    "runner, ms": "{runner_ms:.3f}",
    "scheduler and outputs, ms": "{engine_ms:.3f}",
    "message to ranks, ms": "{message_ms:.3f}",
}


def run(args: BenchArgs) -> None:
    options, rounds = args.build(GpuHostOptions), args.build(RoundOptions)
    if not is_installed("triton"):
        raise ValueError("this benchmark needs the triton package, for the layout of the sampler's plan")
    num_steps = options.decode_steps * rounds.rounds
    # A sequence starts in each step, and the earlier ones decode meanwhile.
    longest = max(options.contexts, default=0) + options.sequences + 2 * num_steps + 4
    fixed = {"device": "cpu", "load_format": "dummy", "optimization_level": 0, "async_scheduling": True}
    config = args.changed(**fixed, max_model_len=longest).create_engine_config()
    tokenizer, rows = load_tokenizer(config), []
    generation = load_generation_config(config.model_config, config.load_config)
    with contextlib.closing(build_runner(config.runner_config())) as real:
        for context in options.contexts:
            for name, sampling in _SAMPLING.items():
                runner = _without_kernels(real, config, options.sequences)
                limits = options.sequences, context + options.sequences, False
                engine = Engine(
                    config,
                    runner,
                    tokenizer,
                    generation,
                    lambda *given, own=limits: OverlappedScheduler(*given, *own),
                )
                _fill(engine, options.sequences, context, sampling)
                times = _time(engine, runner, num_steps) | _time_messages(engine, runner, num_steps)
                rows.append({"context": context, "sampling": name, **times})
    result = {**facts_of(config, measured=False), "sequences": options.sequences, "steps": rows}
    print_report(result, rounds.json, steps=_COLUMNS)


class _UploadedInputs(InputBuffers):
    def __init__(self, signature: Signature, sequences: int) -> None:
        super().__init__(signature, sequences, sequences, sequences, _CPU)
        self._memory = DeviceInputs(signature, sequences, sequences, _CPU)


class _NoCapture(GraphDispatcher):
    def prepare(self, bucket: Bucket) -> None:
        """On a GPU, every graph has been captured at start-up."""


class _NoGraphs(Graphs):
    def run(self, inputs: Sequence[Tensor], bucket: Bucket | None, num_tokens: int, one_off: bool) -> Tensor:
        return inputs[0]  # in place of the logits, which only kernels read


@dataclasses.dataclass
class _TimedResult:
    runner: "_TimedRunner"
    submitted: SubmittedStep

    def result(self) -> StepResult:
        start = time.perf_counter()
        result = self.submitted.result()
        self.runner.seconds += time.perf_counter() - start
        return result


class _TimedRunner(ModelRunner):
    seconds = 0.0
    last_step: Step

    def submit(self, step: Step) -> SubmittedStep:
        self.last_step = step
        if step.sequences[-1].num_tokens > 1:
            step = Step([*step.sequences[:-1], _last_token_of(step.sequences[-1])])
        start = time.perf_counter()
        submitted = super().submit(step)
        self.seconds += time.perf_counter() - start
        return _TimedResult(self, submitted)


def _last_token_of(prompt: ScheduledSequence) -> ScheduledSequence:
    """So that every step fits the decode graph."""
    slots = prompt.slots and prompt.slots._replace(snapshots=())
    return dataclasses.replace(prompt, start=prompt.start + prompt.num_tokens - 1, token_ids=[0], slots=slots)


def _without_kernels(real: ModelRunner, config: EngineConfig, sequences: int) -> _TimedRunner:
    layout, longest = state_layout(real.model), real.context.max_model_len
    compilation = dataclasses.replace(
        config.compilation_config,
        cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY,
        cudagraph_capture_sizes=[sequences],
        max_cudagraph_capture_size=sequences,
    )
    parts: dict[str, Any] = {
        "dispatcher": _NoCapture(compilation, sequences, CompileReport()),
        "inputs": _UploadedInputs(Signature(layout, longest), sequences),
    }
    # With spare rows, the graph's plan has room for a whole prompt that is to be penalized.
    sampler = Sampler(real.vocab_size, _CPU, 0, "raw_logprobs", fused_rows=sequences + longest // 1000 + 1)
    own: dict[str, Any] = {
        "pools": layout.pools(sequences * (longest // real.context.kv_format.block_size + 2)),
        "graphs": _NoGraphs(**vars(real.graphs) | parts),
        "head": SamplingHead(real.model, config.runner_config(), sampler),
    }
    return _TimedRunner(**vars(real) | own)


def _fill(engine: Engine, sequences: int, context: int, sampling: dict[str, Any]) -> None:
    rng, params = random.Random(0), SamplingParams(**sampling, max_tokens=None, ignore_eos=True)
    for _ in range(sequences):
        prompt = rng.choices(range(engine.runner.vocab_size), k=context)
        engine.add(engine.requests.create({"prompt_token_ids": prompt}, params), lambda _: None)
        engine.step()
    engine.step()


def _time(engine: Engine, runner: _TimedRunner, num_steps: int) -> dict[str, float]:
    """Medians. The runner's part is all of `submit`, and the reading of the result."""
    runner_ms, engine_ms = [], []
    for _ in range(num_steps):
        runner.seconds, start = 0.0, time.perf_counter()
        engine.step()
        engine_ms.append(1e3 * (time.perf_counter() - start - runner.seconds))
        runner_ms.append(1e3 * runner.seconds)
    return {"runner_ms": statistics.median(runner_ms), "engine_ms": statistics.median(engine_ms)}


def _time_messages(engine: Engine, runner: _TimedRunner, num_steps: int) -> dict[str, float]:
    """What several ranks add: the engine writes each step, and they read it."""
    sender, receiver, message_ms = StepSender(), StepReceiver(), []
    for _ in range(num_steps):
        engine.step()
        start = time.perf_counter()
        receiver.receive(pickle.loads(sender.send(runner.last_step, pickle.dumps)))
        message_ms.append(1e3 * (time.perf_counter() - start))
    return {"message_ms": statistics.median(message_ms)}
