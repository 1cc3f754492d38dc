"""Calls into native kernels. While a launch list is being recorded, they are noted instead of run."""

import ctypes
import struct
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.errors import CompilationError
from compilation.native.build import load_library
from compilation.torch_internals import empty_strided_cpu

MAX_INTEGERS, MAX_FLOATS = 64, 8  # as in launcher.cpp


class Recorder(Protocol):
    def add_launch(self, launcher: "Launcher", launch: bytes, tensors: Sequence[Tensor]) -> None: ...

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor: ...


active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)
# By address, for whoever times launches.
_kernel_names: dict[int | None, str] = {}


def kernel_name(launch: bytes) -> str:
    return _kernel_names[struct.unpack_from("=q", launch)[0]]


class Launcher:
    def __init__(self, cache: CompileCache) -> None:
        self._run = load_library("launcher", [Path(__file__).with_name("launcher.cpp")], cache).run_launches
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int64)
        self._run.restype = ctypes.c_char_p

    def run(self, launches: bytes) -> None:
        if (message := self._run(launches, len(launches))) is not None:
            raise RuntimeError(message.decode(errors="replace"))


class NativeKernel:
    """`signature` has a letter for each argument: p for a tensor or None, i for int64, f for float."""

    def __init__(
        self, launcher: Launcher, library: ctypes.CDLL, symbol: str, signature: str, name: str = ""
    ) -> None:
        floats = signature.count("f")
        integers = len(signature) - floats
        if integers > MAX_INTEGERS or floats > MAX_FLOATS:
            raise CompilationError(
                f"A kernel takes {len(signature)} arguments, more than can be launched. "
                "Split the graph at more ops (splitting_ops)."
            )
        self._launcher = launcher
        self._header = (ctypes.cast(library[symbol], ctypes.c_void_p).value, integers, floats)
        _kernel_names[self._header[0]] = name or symbol
        self._pack = struct.Struct(f"={3 + integers}q" + "f4x" * floats).pack
        self._pointers = [index for index, letter in enumerate(signature) if letter == "p"]
        order = sorted(range(len(signature)), key=lambda index: signature[index] == "f")
        self._order = None if order == sorted(order) else order

    def __call__(self, *arguments: Any) -> None:
        words = list(arguments)
        for index in self._pointers:
            words[index] = 0 if words[index] is None else words[index].data_ptr()
        if self._order:
            words = [words[index] for index in self._order]
        launch = self._pack(*self._header, *words)
        if (recorder := active_recorder.get()) is None:
            self._launcher.run(launch)
        else:
            tensors = [arguments[index] for index in self._pointers if arguments[index] is not None]
            recorder.add_launch(self._launcher, launch, tensors)


def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory for a kernel's result. A recording takes it from its own pool."""
    if (recorder := active_recorder.get()) is None:
        return empty_strided_cpu(shape, strides, dtype)
    return recorder.allocate(shape, strides, dtype)
