"""Loads, compiles and captures a model at start-up, then turns each step into sampled tokens."""

import contextlib
import copy
import functools
import gc
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.collector import collector_paused
from compilation.compiler import Compiler
from compilation.graphs.backend import GraphBackend
from compilation.graphs.cuda import CudaGraphBackend
from compilation.graphs.dispatcher import Bucket, GraphDispatcher
from compilation.graphs.launch_list import LaunchListBackend
from compilation.graphs.one_off import OneOffLists
from compilation.profiling import label
from compilation.program import Program, StoredProgram
from compilation.report import CompileReport
from compilation.torch_internals import profiler_enabled
from kv.layout import CacheLayout
from kv.sizing import count_blocks
from kv.tensors import allocate_caches
from model_executor.config import RunnerConfig
from model_executor.layers.context import BuildContext
from model_executor.loader.build import loading_model
from model_executor.loader.update import WeightUpdater
from model_executor.models.base import CausalLM
from model_executor.runner.compiled_model import MIN_BLOCKS, compile_model
from model_executor.runner.inputs import InputBuffers
from model_executor.runner.memory import GpuBudget, host_budget
from model_executor.runner.profiler import Profiler
from model_executor.runner.sleep import memory_of
from model_executor.runner.threads import limit_threads
from model_executor.sampling.sampler import LogitsOf, Sampled, Sampler
from model_executor.sampling.transfer import upload
from model_executor.step import Adapter, SamplingSpec, ScheduledSequence, Step

if TYPE_CHECKING:
    from model_executor.lora.slots import AdapterSlots

logger = logging.getLogger(__name__)


def graph_backend(device: torch.device) -> GraphBackend:
    return CudaGraphBackend() if device.type == "cuda" else LaunchListBackend()


def _count_tokens(step: Step) -> int:
    return sum(sequence.num_tokens for sequence in step.sequences)


class ModelRunner:
    def __init__(self, config: RunnerConfig) -> None:
        self._config = config
        # With its index, since the current device is per thread.
        on_gpu = config.device.device == "cuda"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._report = CompileReport()
        self.profiler = Profiler(self._device)
        self.overlaps = config.async_scheduling
        # The previous step's tokens, and each sequence's index among them.
        self._in_flight: tuple[Tensor, dict[int, int]] | None = None
        self._adapters: AdapterSlots | None = None
        self._one_off = OneOffLists()
        self._needed_rows = np.ones(config.max_num_batched_tokens, dtype=bool)
        try:
            # Buffers made in a caller's inference mode could not be written outside it.
            # Start-up makes millions of lasting objects, which the collector would walk again and again.
            with torch.inference_mode(False), torch.no_grad(), collector_paused():
                self._start()
        except torch.OutOfMemoryError as error:
            raise ValueError(
                "The GPU ran out of memory at start-up. Lower gpu_memory_utilization, kv_cache_memory_bytes "
                f"or max_num_batched_tokens, or use a smaller model. Torch says: {error}"
            ) from error
        logger.info("Started in %s.", self._report.describe_startup())

    @property
    def model(self) -> CausalLM:
        return self._model

    @property
    def caches(self) -> Sequence[Tensor]:
        """Each layer's keys, then its values."""
        return self._caches

    @property
    def adapters(self) -> "AdapterSlots | None":
        return self._adapters

    @property
    def program(self) -> StoredProgram | None:
        """None unless the compilation mode is 3."""
        return self._forward.stored if isinstance(self._forward, Program) else None

    def submit(self, step: Step) -> Sampled:
        """On a GPU this only queues the work."""
        with self._on_device():
            with label("forward"):
                one_off = self._records_whole_steps and not profiler_enabled()  # which wants each piece
                logits_of = self.forward(step, self.bucket_for(step), all_rows=False, one_off=one_off)
            with label("sample"):
                sampled = self._sampler.run(step, logits_of)
        if self.overlaps:
            sampling = (sequence.sequence_id for sequence in step.sequences if sequence.samples)
            self._in_flight = (
                sampled.token_ids,
                {sequence_id: index for index, sequence_id in enumerate(sampling)},
            )
        return sampled

    def bucket_for(self, step: Step) -> Bucket | None:
        num_tokens = _count_tokens(step)
        return self._graphs.select(num_tokens, decode_only=num_tokens == len(step.sequences))

    def forward(
        self, step: Step, bucket: Bucket | None, all_rows: bool = True, one_off: bool = False
    ) -> LogitsOf:
        """Replays the bucket's graph, or runs without one. The result is valid until the next step.

        Without `all_rows`, it has only the rows that the step samples or scores. With `one_off`, a
        step that has no bucket is recorded just for this once.
        """
        sequences = step.sequences
        self._mark_needed_rows(sequences, all_rows)
        arguments = [*self._inputs.fill(sequences, bucket), *self._caches]
        if self._in_flight is not None:
            self._inputs.fill_in_flight(sequences, *self._in_flight)
        if self._adapters is not None:
            self._adapters.select(sequences, len(arguments[0]))
        if bucket is None:
            self._report.ungraphed_steps += 1
            if one_off:
                output = self._one_off.run(lambda: self._forward(*arguments), len(arguments[0]))
            else:
                output = self._forward(*arguments)
        else:
            output = self._graphs.replay(bucket, arguments, _count_tokens(step))

        def logits_of(rows: Sequence[int]) -> Tensor:
            if bucket and bucket.kind == "full_decode":
                return output if len(rows) == bucket.size else self._rows(output, rows)
            with label("logits"):
                return self._model.logits(self._rows(output, rows))

        return logits_of

    def compile_report(self) -> CompileReport:
        return copy.deepcopy(self._report)

    def update_weights(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Works while asleep too. Returns the names of dropped weights that are still missing."""
        with self._between_steps():
            self._weights.check(tensors)
            self._memory.restore_weights()
            self._weights.write(tensors)
        return self._weights.missing()

    def reload_weights(self, path: str | None) -> None:
        with self._between_steps():
            source = self._weights.open(path)
            self._memory.restore_weights()
            try:
                self._weights.load(source, path)
            except ValueError as error:  # which would tell the engine that nothing was written
                raise RuntimeError(f"the checkpoint changed while it was loaded: {error}") from error

    def sleep(self, level: int) -> None:
        with self._between_steps():
            self._in_flight = None
            if self._memory.moves:
                vars(self).pop("_graphs", None)
            self._one_off.release()
            self._memory.release_caches()
            if level == 2:
                self._weights.drop()
                if self._adapters is not None:
                    self._adapters.clear()
            self._memory.release_weights(keep=level == 1)
            self._empty_device_cache()

    def wake_up(self) -> list[str]:
        """Returns what `update_weights` does."""
        with self._between_steps():
            self._memory.restore_weights()
            self._weights.restore()
            self._memory.restore_caches()
            if "_graphs" not in vars(self):
                graphs = GraphDispatcher(self._config.compilation, self._config.max_num_seqs, self._report)
                self._capture(graphs)
                self._graphs = graphs
        return self._weights.missing()

    def check_adapter(self, adapter: Adapter, keep: Collection[Adapter]) -> None:
        """Must come before any step that names the adapter. Earlier ones are forgotten, but for `keep`."""
        assert self._adapters is not None
        self._adapters.check(adapter, keep)

    def close(self) -> None:
        self._one_off.release()
        self._adapters = None
        for name in ("_graphs", "_forward", "_model", "_caches", "_inputs", "_weights", "_memory", "context"):
            vars(self).pop(name, None)
        self._empty_device_cache()

    def _empty_device_cache(self) -> None:
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the calling thread's current device."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Waits for the device on both sides: a step may be in flight, and a trainer goes on to write."""
        with self._on_device(), torch.inference_mode(False), torch.no_grad():
            self._synchronize()
            yield
            self._synchronize()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _mark_needed_rows(self, sequences: Sequence[ScheduledSequence], all_rows: bool) -> None:
        needed, row = self._needed_rows.data, 0
        for sequence in sequences:
            end = row + sequence.num_tokens
            if end - row > 1:
                self._needed_rows[row:end] = all_rows or sequence.prompt_logprobs is not None
            needed[end - 1] = True
            row = end

    def _rows(self, tensor: Tensor, rows: Sequence[int]) -> Tensor:
        if rows[-1] - rows[0] + 1 == len(rows):  # they ascend
            return tensor[rows[0] : rows[-1] + 1]
        return tensor.index_select(0, upload(rows, np.int64, self._device))

    def _start(self) -> None:
        config, device, report = self._config, self._device, self._report
        gpu_budget = GpuBudget(config.cache.gpu_memory_utilization) if device.type == "cuda" else None
        if device.type == "cpu":
            limit_threads()
        cache = CompileCache(config.compilation)
        compiler = Compiler(config.compilation, cache, report)
        with contextlib.ExitStack() as stack:
            with report.timing("model"):
                prepare = (
                    functools.partial(self._add_adapter_slots, cache) if config.lora.enable_lora else None
                )
                loading = stack.enter_context(loading_model(config, device, cache, prepare))
            self._model, self.context, self.layout = loading.model, loading.context, loading.layout
            self.vocab_size = self._model.spec.vocab_size
            self._sampler = Sampler(self.vocab_size, device, config.model.seed, config.model.logprobs_mode)
            self._forward = compile_model(compiler, loading, config, torch.from_numpy(self._needed_rows))
            # Recording a launch list reads no weight, so on CPU they go on loading meanwhile.
            with report.timing("kernels" if gpu_budget is None else "weights"):
                loading.wait(weights=gpu_budget is not None)
            self._prepare_steps(loading.layout, loading.context.max_model_len, gpu_budget)
            with report.timing("weights"):
                loading.wait()
        self._weights = WeightUpdater(self._model, self.context, config)
        self._memory = memory_of(self.context, list(self._model.parameters()), self._caches)

    def _add_adapter_slots(self, cache: CompileCache, model: CausalLM, context: BuildContext) -> None:
        from model_executor.lora.slots import AdapterSlots  # Other engines need not even import it.

        self._adapters = AdapterSlots(model, context, self._config, cache)

    def _prepare_steps(self, layout: CacheLayout, max_model_len: int, gpu_budget: GpuBudget | None) -> None:
        config, device, report = self._config, self._device, self._report
        self._graphs = GraphDispatcher(config.compilation, config.max_num_seqs, report)
        max_blocks = -(-max_model_len // layout.block_size)
        decode_sizes = [bucket.size for bucket in self._graphs.buckets if bucket.kind == "full_decode"]
        self._records_whole_steps = device.type == "cpu" and bool(decode_sizes)
        self._inputs = InputBuffers(
            config.max_num_batched_tokens,
            config.max_num_seqs,
            max([config.max_num_seqs, *decode_sizes]),
            max_blocks,
            layout.block_size,
            device,
        )
        with report.timing("allocate cache"):
            budget = host_budget() if gpu_budget is None else self._profile(gpu_budget, layout)
            self.num_blocks = count_blocks(config.cache, layout, budget, config.max_num_seqs * max_blocks)
            self._allocate_caches(layout, self.num_blocks)
        if self._graphs.buckets:
            with report.timing("capture"):
                self._capture(self._graphs)

    def _capture(self, graphs: GraphDispatcher) -> None:
        if graphs.buckets:
            graphs.capture(graph_backend(self._device), self._forward, self._decode, self._padding_step)

    def _decode(self, *arguments: Tensor) -> Tensor:
        """When every row is sampled, the output projection can be in the graph."""
        return self._model.logits(self._forward(*arguments))

    def _padding_step(self, bucket: Bucket) -> list[Tensor]:
        return [*self._inputs.fill([], bucket), *self._caches]

    def _allocate_caches(self, layout: CacheLayout, num_blocks: int) -> None:
        self._caches = [
            tensor
            for pair in allocate_caches(layout, max(num_blocks, MIN_BLOCKS), self._device)
            for tensor in pair
        ]

    def _profile(self, budget: GpuBudget, layout: CacheLayout) -> int:
        """Also launches every variant of every kernel once, so that none is compiled after start-up."""
        config, buckets = self._config, self._graphs.buckets
        self._allocate_caches(layout, 1)
        most_tokens = config.max_num_batched_tokens
        ends = [
            1,
            2,
            most_tokens,
            *config.compilation.static_sizes(),
            *(config.compilation.compile_ranges_endpoints or ()),
        ]
        for size in sorted({min(end, most_tokens) for end in ends}):
            self._forward(*self._padding_step(Bucket("piecewise", size)))
        for size in sorted({1, config.max_num_seqs}):
            self._forward(*self._padding_step(Bucket("full_decode", size)))

        def largest_step() -> None:
            hidden = self._forward(*self._padding_step(Bucket("piecewise", most_tokens)))
            hardest = SamplingSpec(temperature=1.0, top_k=2, top_p=0.5, seed=0, num_logprobs=1)
            step = Step([ScheduledSequence(n, 0, [0], [], True, hardest) for n in range(config.max_num_seqs)])
            self._sampler.run(step, lambda rows: self._model.logits(self._rows(hidden, rows)).zero_())

        def largest_graph() -> None:
            hidden = self._forward(*self._padding_step(Bucket("piecewise", buckets[0].size)))
            self._model.logits(hidden[: config.max_num_seqs])

        return budget.measure(
            largest_step, largest_graph if buckets else None, len(buckets) * layout.num_layers
        )
