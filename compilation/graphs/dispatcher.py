"""Decides which graphs exist, captures them, and picks one for each step."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from compilation.config import CompilationConfig, CUDAGraphMode
from compilation.errors import CompilationError
from compilation.graphs.backend import GraphBackend
from compilation.graphs.captured import FullGraph, PiecewiseGraphs
from compilation.profiling import label
from compilation.program import Program
from compilation.progress import progress
from compilation.report import BucketReport, CompileReport

logger = logging.getLogger(__name__)


class Bucket(NamedTuple):
    kind: Literal["piecewise", "full", "full_decode"]
    size: int


class GraphDispatcher:
    def __init__(self, config: CompilationConfig, max_num_seqs: int, report: CompileReport) -> None:
        self._config, self._report = config, report
        mode = config.cudagraph_mode or CUDAGraphMode.NONE
        sizes = sorted(config.cudagraph_capture_sizes or ())
        self._decode: list[Bucket] = []
        self._mixed: list[Bucket] = []
        if mode.decode_mode is CUDAGraphMode.FULL:
            # Up to the first bucket that holds the largest decode batch.
            reach = bisect.bisect_left(sizes, max_num_seqs) + 1
            self._decode = [Bucket("full_decode", size) for size in sizes[:reach]]
        if mode.mixed_mode is not CUDAGraphMode.NONE:
            self._mixed = [
                Bucket("full" if mode.mixed_mode is CUDAGraphMode.FULL else "piecewise", n) for n in sizes
            ]
        # Largest first, so that the smaller ones fit in the memory that it leaves in the pool.
        self.buckets = sorted([*self._decode, *self._mixed], key=lambda bucket: -bucket.size)
        self._graphs: dict[Bucket, FullGraph | PiecewiseGraphs] = {}
        self._addresses: dict[Bucket, list[int]] = {}
        self._usage = {bucket: BucketReport(*bucket) for bucket in sorted(self.buckets)}
        report.buckets = list(self._usage.values())
        self.decode_sizes = [bucket.size for bucket in self._decode]
        # It owns the graphs' memory.
        self._backend: GraphBackend | None = None
        self._capture_later: Callable[[Sequence[Bucket]], None] | None = None

    @property
    def is_captured(self) -> bool:
        return self._backend is not None

    def release(self) -> None:
        self._graphs, self._backend, self._capture_later = {}, None, None

    def select(self, num_tokens: int, decode_only: bool) -> Bucket | None:
        """The bucket to pad the step to, or None if it runs without a graph."""
        for buckets in (self._decode, self._mixed) if decode_only else (self._mixed,):
            if buckets and num_tokens <= buckets[-1].size:
                return buckets[bisect.bisect_left(buckets, num_tokens, key=lambda bucket: bucket.size)]
        return None

    def capture(
        self,
        backend: GraphBackend,
        forward: Callable[..., Tensor],
        decode: Callable[..., Tensor],
        padding_step: Callable[[Bucket], Sequence[Tensor]],
    ) -> None:
        """`padding_step` fills the persistent input buffers with a step that touches no live data.

        Where the rest can wait for `prepare`, only the smallest of each kind is captured, to show any fault.
        """
        capture = functools.partial(self._capture, backend, forward, decode, padding_step)
        if backend.captures_on_demand:
            capture([*self._decode[:1], *self._mixed[:1]])
        else:
            capture(progress(self.buckets, "Capturing graphs", "graph"))
        self._backend, self._capture_later = backend, capture

    def prepare(self, bucket: Bucket) -> None:
        """Must come before a step's inputs are filled in, since a capture overwrites them."""
        if bucket not in self._graphs:
            assert self._capture_later is not None
            with torch.inference_mode(False), torch.no_grad():
                self._capture_later([bucket])

    def _capture(
        self,
        backend: GraphBackend,
        forward: Callable[..., Tensor],
        decode: Callable[..., Tensor],
        padding_step: Callable[[Bucket], Sequence[Tensor]],
        buckets: Iterable[Bucket],
    ) -> None:
        with backend.capturing():
            for bucket in buckets:
                arguments = padding_step(bucket)
                run = decode if bucket.kind == "full_decode" else forward
                self._addresses[bucket] = [argument.data_ptr() for argument in arguments]
                try:
                    for _ in range(self._config.cudagraph_num_of_warmups or 0):
                        run(*arguments)
                    if bucket.kind == "piecewise":
                        assert isinstance(run, Program), "only mode 3 has pieces"
                        self._graphs[bucket] = PiecewiseGraphs(backend, run, arguments)
                    else:
                        self._graphs[bucket] = FullGraph(backend, run, arguments)
                except RuntimeError as error:
                    raise CompilationError(
                        f"Capturing the {bucket.kind} graph for {bucket.size} tokens failed: {error}\n"
                        "If memory ran out, lower gpu_memory_utilization or max_cudagraph_capture_size. "
                        "Otherwise an op cannot be captured: add it to splitting_ops and set cudagraph_mode "
                        "to PIECEWISE, or set cudagraph_mode to NONE."
                    ) from error
        if (unrecorded := sorted(backend.unrecorded_ops)) != self._report.unrecorded_ops:
            self._report.unrecorded_ops = unrecorded
            logger.info(
                "These ops are not native kernels, so replays call them from Python: %s.",
                ", ".join(self._report.unrecorded_ops),
            )

    def replay(self, bucket: Bucket, arguments: Sequence[Tensor], num_tokens: int) -> Tensor:
        """The result is valid until the next replay of any bucket."""
        if self._config.cudagraph_check_addresses:
            for index, (argument, address) in enumerate(zip(arguments, self._addresses[bucket], strict=True)):
                if argument.data_ptr() != address:
                    raise RuntimeError(
                        f"input {index} of the graph for {bucket} has moved since it was captured"
                    )
        usage = self._usage[bucket]
        usage.replays += 1
        usage.padded_tokens += bucket.size - num_tokens
        with label(f"{bucket.kind} graph {bucket.size}"):
            return self._graphs[bucket].replay(arguments)
