"""Where in the model's code each traced op came from, and the refusal that names that place."""

import contextlib
import itertools
import linecache
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from compilation import torch_internals
from model_executor.checkpoint import CheckpointError

# An fx.Node. That types its arguments as a union of everything, which each use would have to narrow.
Node: TypeAlias = Any


class Origin(NamedTuple):
    file: str = ""
    line: int = 0
    # Rises on entering and on leaving each layer.
    stage: int = 0
    # Tells one call of a module from every other. It is that of the innermost module.
    call: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line} (`{linecache.getline(self.file, self.line).strip()}`)"


class Refusal(CheckpointError):
    """The model does something that the importer cannot prove it would run exactly."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        if node is not None:
            name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
            reason = f"{name} {reason}, at {origin_of(node)}"
        super().__init__(reason)


def origin_of(node: Node) -> Origin:
    return node.meta.get("origin", Origin())


class OriginRecorder(torch_internals.OpInterceptor):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._layers = {
            layer for part in model.modules() if isinstance(part, nn.ModuleList) for layer in part
        }
        classes = {base for part in model.modules() for base in type(part).__mro__}
        files = {getattr(sys.modules.get(each.__module__), "__file__", None) or "" for each in classes}
        self.files = {
            file for file in files if file and not file.startswith(str(Path(torch.__file__).parent))
        }
        self._calls, self._numbers = [0], itertools.count(1)
        self._stage = self._depth = 0

    def locate(self, frames: Iterator[tuple[FrameType, int]]) -> Origin:
        """`frames` are innermost first. A line of a modeling file says more than one of a helper."""
        ours = [
            (frame.f_code.co_filename, line)
            for frame, line in frames
            if frame.f_code.co_filename in self.files
        ]
        own = [place for place in ours if "transformers" not in Path(place[0]).parts[-3:-1]]
        return Origin(*(own or ours or [("", 0)])[0], self._stage, self._calls[-1])

    def intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, origin = op(*args, **kwargs), self.locate(_frames(sys._getframe()))
        for node in reversed(torch_internals.graph_being_traced().nodes):
            if "origin" in node.meta:
                break
            node.meta["origin"] = origin
        return result

    @contextlib.contextmanager
    def following_calls(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for part in self._model.modules():
                hooks.enter_context(part.register_forward_pre_hook(self._enter))
                hooks.enter_context(part.register_forward_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, _: object) -> None:
        self._calls.append(next(self._numbers))
        if module in self._layers:
            self._stage, self._depth = self._stage + (not self._depth), self._depth + 1

    def _leave(self, module: nn.Module, *_: object) -> None:
        self._calls.pop()
        if module in self._layers:
            self._depth -= 1
            self._stage += not self._depth


def _frames(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back
