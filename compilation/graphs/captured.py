"""A captured step: one graph, or a graph for each piece with the splitting ops called in between."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from compilation.graphs.backend import GraphBackend
from compilation.profiling import label
from compilation.program import Call, Program
from compilation.torch_internals import profiler_enabled


class FullGraph:
    def __init__(
        self, backend: GraphBackend, forward: Callable[..., Tensor], arguments: Sequence[Tensor]
    ) -> None:
        self._graph, output = backend.capture(lambda: forward(*arguments))
        self._output = backend.borrow(output)

    def replay(self, _arguments: Sequence[Tensor]) -> Tensor:
        self._graph.replay()
        return self._output


class PiecewiseGraphs:
    """The calls between the graphs see each step's own arguments, so the number of sequences may vary."""

    def __init__(self, backend: GraphBackend, program: Program, arguments: Sequence[Tensor]) -> None:
        self._program = program
        self._steps: list[Callable[[Sequence[Any]], None]] = []
        num_inputs = len(program.stored.inputs)

        def record(call: Call, code: Callable[..., Any], inputs: list[Any]) -> Sequence[Tensor]:
            if call.piece not in program.stored.ungraphed:
                graph, outputs = backend.capture(lambda: code(inputs))
                self._steps.append(lambda _: graph.replay())
                return outputs
            sources = [
                number if number < num_inputs else backend.borrow(value)
                for number, value in zip(call.inputs, inputs, strict=True)
            ]
            # The next graph needs fixed addresses, so each replay copies its results into these first ones.
            outputs = code(inputs) if call.outputs else ()
            self._steps.append(functools.partial(_call_between_graphs, code, sources, outputs))
            return outputs

        self._output = backend.borrow(program.run(arguments, record))

    def replay(self, arguments: Sequence[Tensor]) -> Tensor:
        inputs = self._program.bind(arguments)
        with self._program.running():
            if profiler_enabled():
                for call, step in zip(self._program.stored.calls, self._steps, strict=True):
                    with label(call.name):
                        step(inputs)
            else:
                for step in self._steps:
                    step(inputs)
        return self._output


def _call_between_graphs(
    code: Callable[..., Any],
    sources: Sequence[int | Tensor],
    outputs: Sequence[Tensor],
    inputs: Sequence[Any],
) -> None:
    results = code([inputs[source] if isinstance(source, int) else source for source in sources])
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
