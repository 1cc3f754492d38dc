"""Runs the compiled model: through the graph that was captured for a step's bucket, or without one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from compilation.compiler import Forward
from compilation.graphs.backend import GraphBackend
from compilation.graphs.cuda import CudaGraphBackend
from compilation.graphs.dispatcher import Bucket, GraphDispatcher
from compilation.graphs.launch_list import LaunchListBackend
from compilation.graphs.one_off import OneOffLists
from compilation.report import CompileReport
from model_executor.runner.inputs import InputBuffers


def graph_backend(device: torch.device) -> GraphBackend:
    return CudaGraphBackend() if device.type == "cuda" else LaunchListBackend(in_any_order=True)


@dataclass
class Graphs:
    forward: Forward
    # The head's part of a decode graph.
    project: Callable[[Tensor], Tensor]
    dispatcher: GraphDispatcher
    inputs: InputBuffers
    state: list[Tensor]
    device: torch.device
    report: CompileReport
    _one_off: OneOffLists = field(default_factory=OneOffLists)

    def capture(self) -> None:
        """Does nothing if the graphs are there already."""
        if self.dispatcher.buckets and not self.dispatcher.is_captured:
            self.dispatcher.capture(graph_backend(self.device), self.forward, self._decode, self.padding_step)

    def release_activations(self) -> None:
        self._one_off.release()

    def padding_step(self, bucket: Bucket) -> list[Tensor]:
        return [*self.inputs.fill([], bucket), *self.state]

    def run(self, inputs: Sequence[Tensor], bucket: Bucket | None, num_tokens: int, one_off: bool) -> Tensor:
        """With `one_off`, a step that has no bucket may be recorded just for this once."""
        arguments = [*inputs, *self.state]
        if bucket is not None:
            return self.dispatcher.replay(bucket, arguments, num_tokens)
        self.report.ungraphed_steps += 1
        if one_off and self.device.type == "cpu" and self.dispatcher.decode_sizes:
            return self._one_off.run(lambda: self.forward(*arguments), num_tokens)
        return self.forward(*arguments)

    def _decode(self, *arguments: Tensor) -> Tensor:
        return self.project(self.forward(*arguments))
