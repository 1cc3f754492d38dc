"""Turns each step into results, with the parts that `startup` has built."""

import contextlib
import functools
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from compilation.graphs.dispatcher import Bucket
from compilation.profiling import label
from compilation.program import Program, StoredProgram
from compilation.torch_internals import profiler_enabled
from kv.specs import PoolSize
from model_executor.control import Command, LateStep, SubmittedStep, T
from model_executor.layers.context import BuildContext
from model_executor.loader.update import WeightUpdater
from model_executor.lora.slots import AdapterSlots
from model_executor.models.base import CausalLM
from model_executor.runner.graphs import Graphs
from model_executor.runner.heads import Head, RowsOf
from model_executor.runner.profiler import Profiler
from model_executor.runner.sleep import Memory
from model_executor.sampling.transfer import upload
from model_executor.step import Step
from model_executor.transfer.mover import Mover

if TYPE_CHECKING:
    from model_executor.runner.images import ImageFeed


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
    images: "ImageFeed | None" = None
    late_step: LateStep | None = None
    # None without tiers under the prefix cache.
    mover: Mover | None = None

    failure = None
    label = staticmethod(label)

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
                bucket, samples = self.bucket_for(step), not step.samples_late
                rows_of = self.forward(step, bucket, all_rows=False, one_off=one_off, samples=samples)
            if step.samples_late:
                self.late_step = LateStep(step, functools.partial(self._sample_late, rows_of))
                return self.late_step
            with label("sample"):
                return self.head.run(step, rows_of)

    def bucket_for(self, step: Step) -> Bucket | None:
        num_tokens = _count_tokens(step)
        return self.graphs.dispatcher.select(num_tokens, decode_only=num_tokens == len(step.sequences))

    def forward(
        self,
        step: Step,
        bucket: Bucket | None,
        all_rows: bool = True,
        one_off: bool = False,
        samples: bool = False,
    ) -> RowsOf:
        """Valid until the next step. Without `all_rows`, it has only the rows that are sampled or scored.

        `samples` promises that the head will run next, so that a decode graph may do its work.
        """
        buffers, is_decode = self.graphs.inputs, bucket is not None and bucket.kind == "full_decode"
        if bucket is not None:
            self.graphs.dispatcher.prepare(bucket)
        self.head.feed(step, buffers)
        rope_positions = None if self.images is None else self.images.stage(step.sequences)
        with label("inputs"):
            buffers.mark_needed_rows(step.sequences, all_rows or is_decode)
            inputs = buffers.fill(step.sequences, bucket, rope_positions, step.sequel)
        self.head.stage(step if samples and is_decode else None)
        if self.adapters is not None:
            self.adapters.select(step.sequences, len(inputs[0]))
        num_tokens = len(step.sequences) if is_decode else _count_tokens(step)
        output = self.graphs.run(inputs, bucket, num_tokens, one_off)

        def rows_of(rows: Sequence[int]) -> Tensor:
            if bucket and is_decode:
                return output if len(rows) == bucket.size else _rows(output, rows)
            with label("logits"):
                return self.head.project(_rows(output, rows))

        return rows_of

    def control(self, command: Command[T]) -> T:
        with (
            self.mover.standing_back() if self.mover and command.ends_requests else contextlib.nullcontext(),
            self._between_steps() if command.changes_runner else contextlib.nullcontext(),
        ):
            if command.ends_requests and self.images and self.images.encoder:
                self.images.encoder.clear()
            return command.run(self)

    def close(self) -> None:
        if self.mover:
            self.mover.close()
        self.adapters = self.images = self.mover = None
        self.release(keep_weights=False, keep_graphs=False)

    def release(self, keep_weights: bool, keep_graphs: bool) -> None:
        """Gives back the memory of the state. Weights that are kept leave a GPU for the host."""
        if not keep_graphs:
            self.graphs.dispatcher.release()
        self.late_step = None
        self.graphs.release_activations()
        self.memory.release_caches()
        self.memory.release_weights(keep_weights)
        if self.context.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _sample_late(self, rows_of: RowsOf, step: Step) -> SubmittedStep:
        with self._on_device(), label("sample"):
            return self.head.run(step, rows_of)

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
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
    """The sum of `num_tokens`, without a call for each sequence whose token is in flight."""
    chunks = [] if step.sequel else [each.token_ids for each in step.sequences if each.token_ids]
    return len(step.sequences) + sum(map(len, chunks)) - len(chunks)


def _rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    if rows[-1] - rows[0] + 1 == len(rows):  # they ascend
        return tensor[rows[0] : rows[-1] + 1]
    return tensor.index_select(0, upload(rows, np.int64, tensor.device))
