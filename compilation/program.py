"""The result of compilation: pieces of code and the order to call them in.

A cold start, a warm start and graph capture all run this same form, and none of them needs Dynamo.
"""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors.torch import load, save
from torch import Tensor, nn

from compilation.piece_code import PieceCode, PieceLoader
from compilation.profiling import label
from compilation.torch_internals import profiler_enabled


class InputName(NamedTuple):
    # A size is the first one of the argument with that index.
    kind: Literal["argument", "size", "state", "constant"]
    key: int | str


class Call(NamedTuple):
    piece: int
    inputs: list[int]
    outputs: list[int]

    @property
    def name(self) -> str:
        """As in a dump."""
        return f"piece_{self.piece}"


@dataclass(frozen=True)
class Variant:
    """A piece's code for an inclusive range of token counts."""

    low: int
    high: int
    code: PieceCode


def module_state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def bind_inputs(
    names: Sequence[InputName], state: Mapping[Any, Tensor], arguments: Sequence[Tensor]
) -> list[Any]:
    return [
        arguments[key] if kind == "argument" else arguments[key].shape[0] if kind == "size" else state[key]  # type: ignore[index]
        for kind, key in names
    ]


@dataclass(frozen=True)
class StoredProgram:
    inputs: list[InputName]
    calls: list[Call]
    output: int
    # The argument whose first size is the token count.
    token_argument: int
    # For each piece; the first variant that holds a token count serves it.
    code: list[list[Variant]]
    # Pieces that piecewise graphs leave out.
    ungraphed: list[int]
    split_ops: list[int]
    pass_matches: dict[str, int]
    # What only the trace could tell about the code's origins; see `compilation.cache.dependencies`.
    dependencies: dict[str, str]

    def save(self, folder: Path, constants: Mapping[str, Tensor]) -> None:
        (folder / "program.json").write_text(json.dumps(asdict(self)))
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in constants.items()}
        (folder / "constants.safetensors").write_bytes(save(tensors))

    @classmethod
    def read(cls, folder: Path) -> tuple["StoredProgram", dict[str, Tensor]]:
        fields = json.loads((folder / "program.json").read_text())
        fields["inputs"] = [InputName(*name) for name in fields["inputs"]]
        fields["calls"] = [Call(*call) for call in fields["calls"]]
        fields["code"] = [
            [Variant(v["low"], v["high"], PieceCode(**v["code"])) for v in variants]
            for variants in fields["code"]
        ]
        return cls(**fields), load((folder / "constants.safetensors").read_bytes())


def _labelled(call: Call, code: Callable[..., Any], inputs: list[Any]) -> Sequence[Any]:
    with label(call.name):
        return code(inputs)


class Program:
    """Callable as the module was. It reads the module's weights in place, so they may change."""

    def __init__(self, stored: StoredProgram, state: Mapping[str, Tensor], loader: PieceLoader) -> None:
        self.stored = stored
        self._state = state
        self._pieces = [[(v.low, v.high, loader.load(v.code)) for v in variants] for variants in stored.code]
        native = all(variant.code.is_native() for variants in stored.code for variant in variants)
        # Surrounds a step that takes more than one native call.
        self.running = loader.launcher().team_held if native else contextlib.nullcontext
        last_use = {value: index for index, call in enumerate(stored.calls) for value in call.inputs}
        self._expired = [
            [value for value in call.inputs if last_use[value] == index and value != stored.output]
            for index, call in enumerate(stored.calls)
        ]

    def __call__(self, *arguments: Tensor) -> Tensor:
        execute = _labelled if profiler_enabled() else lambda _, code, inputs: code(inputs)
        with self.running():
            return self.run(arguments, execute)

    def bind(self, arguments: Sequence[Tensor]) -> list[Any]:
        """The program's inputs, which are its first values."""
        return bind_inputs(self.stored.inputs, self._state, arguments)

    def run(
        self,
        arguments: Sequence[Tensor],
        execute: Callable[[Call, Callable[..., Any], list[Any]], Sequence[Any]],
    ) -> Tensor:
        """`execute` makes each call, given the piece's code and its inputs."""
        tokens = arguments[self.stored.token_argument].shape[0]
        pieces = [
            next(code for low, high, code in variants if low <= tokens <= high) for variants in self._pieces
        ]
        values = dict(enumerate(self.bind(arguments)))
        for call, expired in zip(self.stored.calls, self._expired, strict=True):
            inputs = [values[number] for number in call.inputs]
            for number in expired:
                del values[number]
            values.update(zip(call.outputs, execute(call, pieces[call.piece], inputs), strict=True))
        return values[self.stored.output]
