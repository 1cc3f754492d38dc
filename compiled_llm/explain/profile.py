"""Times a prefill and a decode step, whole and kernel by kernel."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from compilation import torch_internals
from compilation.descriptions import fused_work, named_arguments
from compilation.lineage import NO_WORK
from compilation.native.launch import Launcher, active_recorder, kernel_name
from compilation.torch_internals import OpOverload, tree_leaves
from compiled_llm.config.engine import EngineConfig
from compiled_llm.explain.costs import Cost, StepShape, matmul_cost, matmul_size, op_cost, row_cost
from compiled_llm.explain.timings import Call, Round
from kv.block_manager import BlockManager
from kv.specs import FROM_ZERO, StateSlots
from model_executor.control import Runner
from model_executor.runner.runner import ModelRunner
from model_executor.step import ScheduledSequence, Step

_PROMPT_TOKENS = 256
# A step is timed in as many rounds as fit in the time, within these bounds.
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 15, 8.0


def example_steps(config: EngineConfig, runner: Runner, tokens: int = _PROMPT_TOKENS) -> dict[str, Step]:
    """One prompt, and the token after it if the model generates."""
    longest = config.model_config.max_model_len
    most_tokens = config.scheduler_config.max_num_batched_tokens
    assert longest and most_tokens, "the config is resolved"
    room = int(min([longest, *(pool.most_tokens for pool in runner.pools)]))
    prompt = random.Random(0).choices(range(runner.vocab_size), k=min(tokens + 1, most_tokens + 1, room))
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
def time_step(runner: ModelRunner, step: Step, device: str) -> list[Round]:
    """The whole step and its kernels take turns, so that both meet the same load on the machine."""
    shape = StepShape(step.sequences[0].num_tokens, step.sequences[0].start)

    def without_graphs() -> None:  # A replay shows no single kernel.
        runner.head.run(step, runner.forward(step, None, all_rows=False)).result()

    def one_round() -> Round:
        start = time.perf_counter()
        runner.submit(step).result()
        seconds = time.perf_counter() - start
        timer = CudaTimer(shape) if device == "cuda" else CpuTimer(shape)
        timer.measure(without_graphs)
        return Round(seconds, timer.calls)

    one_round()  # It may record a graph, and touches memory for the first time.
    rounds: list[Round] = []
    end = time.perf_counter() + _SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < end else _FEWEST_ROUNDS):
        rounds.append(one_round())
    return rounds


class _Timer(torch_internals.OpInterceptor):
    def __init__(self, shape: StepShape) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._shape = shape

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = torch_internals.schema(op).name
        if op.is_view or op.namespace == "profiler" or name.removeprefix("aten::") in NO_WORK:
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
        self.calls.append(Call(name, seconds, cost))


class CpuTimer(_Timer):
    """Stands in for a launch list's recorder, so a native kernel is timed without the Python around it."""

    # The times of the launches inside the op that is running.
    _launches: list[float] | None = None

    def measure(self, run: Callable[[], None]) -> None:
        token = active_recorder.set(self)
        try:
            with self:
                run()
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

    def measure(self, run: Callable[[], None]) -> None:
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler, self:
            run()
        self.add_events(profiler.events())

    def add_events(self, events: Any) -> None:
        labelled = iter(list(self.calls))  # Events come in the order in which they began.
        for event in events:
            on_gpu = event.device_type == torch.autograd.DeviceType.CUDA
            seconds = event.device_time_total / 1e6
            if not on_gpu and event.name.startswith(self._LABEL):
                next(labelled).seconds = seconds
            elif on_gpu and event.name.startswith("triton_"):  # Inductor launches these outside any op
                self._add(event.name, seconds, None)

    def _run(self, label: str, call: Callable[[], Any]) -> tuple[Any, float]:
        with record_function(self._LABEL + label):
            return call(), 0.0
