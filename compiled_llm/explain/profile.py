"""Times a prefill and a decode step, whole and kernel by kernel."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from compilation import torch_internals
from compilation.descriptions import fused_work, named_arguments
from compilation.native.launch import Launcher, active_recorder, kernel_name
from compilation.torch_internals import OpOverload, tree_leaves
from compiled_llm.config.engine import EngineConfig
from compiled_llm.explain.costs import Cost, StepShape, matmul_cost, matmul_size, op_cost, row_cost
from kv.block_manager import BlockManager
from kv.specs import FROM_ZERO, StateSlots
from model_executor.control import Runner
from model_executor.step import ScheduledSequence, Step

_PROMPT_TOKENS = 256
_RUNS = 5
_NO_WORK = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")


@dataclass
class KernelRow:
    """All calls of one kernel in one step. Bytes are None where the kernel's arguments cannot be seen."""

    name: str
    calls: int = 0
    seconds: float = 0.0
    bytes: int | None = None
    flops: int = 0


def example_steps(config: EngineConfig, runner: Runner) -> dict[str, Step]:
    """One prompt, and the token after it if the model generates."""
    longest = config.model_config.max_model_len
    most_tokens = config.scheduler_config.max_num_batched_tokens
    assert longest and most_tokens, "the config is resolved"
    room = int(min([longest, *(pool.most_tokens for pool in runner.pools)]))
    prompt = random.Random(0).choices(
        range(runner.vocab_size), k=min(_PROMPT_TOKENS + 1, most_tokens + 1, room)
    )
    blocks = BlockManager(runner.pools)
    blocks.admit(0, prompt, 0, None)
    position = blocks.grow_towards(0, len(prompt)) - 1

    def step(start: int, end: int) -> Step:
        slots = StateSlots(0 if start else FROM_ZERO, 0)
        return Step(
            [ScheduledSequence(0, start, prompt[start:end], blocks.block_tables(0), True, slots=slots)]
        )

    steps = {"prefill": step(0, max(position, 1))}
    if config.model_config.runner != "pooling":
        steps["decode"] = step(position, position + 1)
    return steps


@torch.no_grad()
def step_seconds(runner: Runner, step: Step) -> float:
    times = []
    for _ in range(_RUNS):
        start = time.perf_counter()
        runner.submit(step).result()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def profile_kernels(runner: Runner, step: Step, device: str) -> list[KernelRow]:
    """Slowest first, from the median run. The runner must have no graphs."""
    shape = StepShape(step.sequences[0].num_tokens, step.sequences[0].start)
    runner.submit(step).result()
    runs = []
    for _ in range(_RUNS):
        timer = CudaTimer(shape) if device == "cuda" else CpuTimer(shape)
        timer.measure(runner, step)
        runs.append(sorted(timer.rows.values(), key=lambda row: -row.seconds))
    return sorted(runs, key=lambda rows: sum(row.seconds for row in rows))[_RUNS // 2]


class _Timer(torch_internals.OpInterceptor):
    def __init__(self, shape: StepShape) -> None:
        super().__init__()
        self.rows: dict[str, KernelRow] = {}
        self._shape = shape

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = torch_internals.schema(op).name
        if op.is_view or op.namespace == "profiler" or name.removeprefix("aten::") in _NO_WORK:
            return op(*args, **kwargs)
        label = str(op).removesuffix(".default")
        given = named_arguments(op, args, kwargs)
        if size := matmul_size(name, given):
            label += f" {size[0]}x{size[1]}{fused_work(op, args, kwargs)}"
        result, seconds = self._run(label, lambda: op(*args, **kwargs))
        if size:
            self._add(label, seconds, matmul_cost(size, given, result))
            return result
        leaves = tree_leaves((args, kwargs, result))
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        self._add(label, seconds, op_cost(name, args, list(tensors.values()), self._shape))
        return result

    def _run(self, label: str, call: Callable[[], Any]) -> tuple[Any, float]:
        raise NotImplementedError

    def _add(self, name: str, seconds: float, cost: Cost | None) -> None:
        row = self.rows.setdefault(name, KernelRow(name))
        row.calls += 1
        row.seconds += seconds
        if cost is not None:
            row.bytes = (row.bytes or 0) + cost.bytes
            row.flops += cost.flops


class CpuTimer(_Timer):
    """Stands in for a launch list's recorder, so a native kernel is timed without the Python around it."""

    # The times of the launches inside the op that is running.
    _launches: list[float] | None = None

    def measure(self, runner: Runner, step: Step) -> None:
        token = active_recorder.set(self)
        try:
            with self:
                runner.submit(step).result()
        finally:
            active_recorder.reset(token)

    def add_launch(self, launcher: Launcher, launch: bytes, tensors: Sequence[Tensor]) -> None:
        start = time.perf_counter()
        launcher.run(launch)
        seconds = time.perf_counter() - start
        if self._launches is not None:
            self._launches.append(seconds)
        else:  # generated by Inductor
            self._add(kernel_name(launch), seconds, row_cost(tensors, self._shape))

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch_internals.empty_strided_cpu(shape, strides, dtype)

    def _run(self, label: str, call: Callable[[], Any]) -> tuple[Any, float]:
        self._launches = []
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        launches, self._launches = self._launches, None
        return result, sum(launches) if launches else seconds


class CudaTimer(_Timer):
    """Labels each op for torch.profiler, which knows how long the GPU spent under that label."""

    _LABEL = "explain: "

    def measure(self, runner: Runner, step: Step) -> None:
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler, self:
            runner.submit(step).result()
        self.add_events(profiler.events())

    def add_events(self, events: Any) -> None:
        for event in events:
            on_gpu = event.device_type == torch.autograd.DeviceType.CUDA
            seconds = event.device_time_total / 1e6
            if not on_gpu and event.name.startswith(self._LABEL):
                self.rows[event.name.removeprefix(self._LABEL)].seconds += seconds
            elif on_gpu and event.name.startswith("triton_"):  # Inductor launches these outside any op
                self._add(event.name, seconds, None)

    def _run(self, label: str, call: Callable[[], Any]) -> tuple[Any, float]:
        with record_function(self._LABEL + label):
            return call(), 0.0
