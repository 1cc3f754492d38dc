"""Turns each step into results, with the parts that `startup` has built."""

import contextlib
import copy
import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.dispatcher import Bucket
from compilation.profiling import label
from compilation.program import Program, StoredProgram
from compilation.report import CompileReport
from compilation.torch_internals import profiler_enabled
from kv.specs import PoolSize
from model_executor.control import SubmittedStep
from model_executor.layers.context import BuildContext
from model_executor.loader.update import WeightUpdater
from model_executor.lora.slots import AdapterSlots
from model_executor.models.base import CausalLM
from model_executor.runner.graphs import Graphs
from model_executor.runner.heads import Head, RowsOf
from model_executor.runner.profiler import Profiler
from model_executor.runner.sleep import Memory
from model_executor.sampling.transfer import upload
from model_executor.step import Adapter, Step


@dataclass(eq=False, repr=False)
class ModelRunner:
    model: CausalLM
    context: BuildContext
    pools: list[PoolSize]
    graphs: Graphs
    head: Head
    weights: WeightUpdater
    memory: Memory
    adapters: AdapterSlots | None
    profiler: Profiler
    overlaps: bool

    @property
    def vocab_size(self) -> int:
        return self.model.spec.vocab_size

    @property
    def caches(self) -> Sequence[Tensor]:
        """The tensors of every layer's state."""
        return self.graphs.state

    @property
    def program(self) -> StoredProgram | None:
        """None unless the compilation mode is 3."""
        return self.graphs.forward.stored if isinstance(self.graphs.forward, Program) else None

    def submit(self, step: Step) -> SubmittedStep:
        """On a GPU this only queues the work."""
        with self._on_device():
            with label("forward"):
                one_off = not profiler_enabled()  # which wants each piece
                rows_of = self.forward(step, self.bucket_for(step), all_rows=False, one_off=one_off)
            with label("sample"):
                return self.head.run(step, rows_of)

    def bucket_for(self, step: Step) -> Bucket | None:
        num_tokens = _count_tokens(step)
        return self.graphs.dispatcher.select(num_tokens, decode_only=num_tokens == len(step.sequences))

    def forward(
        self, step: Step, bucket: Bucket | None, all_rows: bool = True, one_off: bool = False
    ) -> RowsOf:
        """Valid until the next step. Without `all_rows`, it has only the rows that are sampled or scored."""
        buffers = self.graphs.inputs
        with label("inputs"):
            buffers.mark_needed_rows(step.sequences, all_rows)
            inputs = buffers.fill(step.sequences, bucket)
        self.head.feed(step, buffers)
        if self.adapters is not None:
            self.adapters.select(step.sequences, len(inputs[0]))
        output = self.graphs.run(inputs, bucket, _count_tokens(step), one_off)

        def rows_of(rows: Sequence[int]) -> Tensor:
            if bucket and bucket.kind == "full_decode":
                return output if len(rows) == bucket.size else _rows(output, rows)
            with label("logits"):
                return self.head.project(_rows(output, rows))

        return rows_of

    def compile_report(self) -> CompileReport:
        return copy.deepcopy(self.graphs.report)

    def update_weights(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Works while asleep too. Returns the names of dropped weights that are still missing."""
        with self.between_steps():
            self.weights.check(tensors)
            self.memory.restore_weights()
            self.weights.write(tensors)
        return self.weights.missing()

    def reload_weights(self, path: str | None) -> None:
        with self.between_steps():
            source = self.weights.open(path)
            self.memory.restore_weights()
            try:
                self.weights.load(source, path)
            except ValueError as error:  # which would tell the engine that nothing was written
                raise RuntimeError(f"the checkpoint changed while it was loaded: {error}") from error

    def sleep(self, level: int) -> None:
        with self.between_steps():
            if level == 2:
                self.weights.drop()
                if self.adapters is not None:
                    self.adapters.clear()
            self.release(keep_weights=level == 1, keep_graphs=not self.memory.moves)

    def wake_up(self) -> list[str]:
        """Returns what `update_weights` does."""
        with self.between_steps():
            self.memory.restore_weights()
            self.weights.restore()
            self.memory.restore_caches()
            self.graphs.capture()
        return self.weights.missing()

    def check_adapter(self, adapter: Adapter, keep: Collection[Adapter]) -> None:
        """Must come before any step that names the adapter. Earlier ones are forgotten, but for `keep`."""
        assert self.adapters is not None
        self.adapters.check(adapter, keep)

    def close(self) -> None:
        self.adapters = None
        self.release(keep_weights=False, keep_graphs=False)

    def release(self, keep_weights: bool, keep_graphs: bool) -> None:
        """Gives back the memory of the state. Weights that are kept leave a GPU for the host."""
        if not keep_graphs:
            self.graphs.dispatcher.release()
        self.graphs.release_activations()
        self.memory.release_caches()
        self.memory.release_weights(keep_weights)
        if self.context.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Waits for the device on both sides: a step may be in flight, and a trainer goes on to write."""
        with self._on_device(), torch.inference_mode(False), torch.no_grad():
            self._synchronize()
            yield
            self._synchronize()

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the calling thread's current device."""
        device = self.context.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def _synchronize(self) -> None:
        if self.context.device.type == "cuda":
            torch.cuda.synchronize()


def _count_tokens(step: Step) -> int:
    return sum(sequence.num_tokens for sequence in step.sequences)


def _rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    if rows[-1] - rows[0] + 1 == len(rows):  # they ascend
        return tensor[rows[0] : rows[-1] + 1]
    return tensor.index_select(0, upload(rows, np.int64, tensor.device))
