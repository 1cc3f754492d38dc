"""Calls into native kernels. While a launch list is being recorded, they are noted instead of run."""

import contextlib
import ctypes
import struct
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.errors import CompilationError
from compilation.native.build import load_library
from compilation.torch_internals import empty_strided_cpu

MAX_INTEGERS, MAX_FLOATS = 64, 8  # as in launcher.cpp
# With a smaller result, an Inductor kernel runs on one thread, and spares ours their leaving and coming back.
_OWN_REGION_ELEMENTS = 1 << 14


class Recorder(Protocol):
    def add_launch(self, launcher: "Launcher", launch: bytes, tensors: Sequence[Tensor]) -> None: ...

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor: ...


active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)
# By address, for whoever times launches.
_kernel_names: dict[int | None, str] = {}


def kernel_name(launch: bytes) -> str:
    return _kernel_names[struct.unpack_from("=q", launch)[0]]


class Launcher:
    # A thread can be in one team only, so a process keeps to the first copy that it loads.
    _library: ClassVar[ctypes.CDLL | None] = None
    _by_cache: ClassVar[MutableMapping[CompileCache, "Launcher"]] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, cache: CompileCache) -> "Launcher":
        """Fetched once, though every library of a start asks for it."""
        with cache.turn:
            if cache not in cls._by_cache:
                cls._by_cache[cache] = cls(cache)
            return cls._by_cache[cache]

    def __init__(self, cache: CompileCache) -> None:
        sources = [Path(__file__).with_name(name) for name in ("launcher.cpp", "team.cpp")]
        loaded = load_library("launcher", sources, cache)
        library = Launcher._library = Launcher._library or loaded
        self._run, self._hold, self._release = library.run_launches, library.hold_team, library.release_team
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int64)
        self._run.restype = ctypes.c_char_p
        self.team_runner = ctypes.cast(library.run_in_team, ctypes.c_void_p).value
        self.stream_noter = ctypes.cast(library.note_streams, ctypes.c_void_p).value

    @contextlib.contextmanager
    def team_held(self) -> Iterator[None]:
        """Keeps the kernels' threads together between launches. Meanwhile torch's own ops get one thread."""
        try:
            self._hold()
            yield
        finally:
            self._release()

    def run(self, launches: bytes) -> None:
        if (message := self._run(launches, len(launches))) is not None:
            raise RuntimeError(message.decode(errors="replace"))


class NativeKernel:
    """`signature` has a letter for each argument: p for a tensor or None, i for int64, f for float.

    `name` is given for a kernel that Inductor generated.
    """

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
        self.address = ctypes.cast(library[symbol], ctypes.c_void_p).value
        self._header = (self.address, integers, floats)
        self._generated = bool(name)
        _kernel_names[self.address] = name or symbol
        self._pack = struct.Struct(f"={4 + integers}q" + "f4x" * floats).pack
        self._pointers = [index for index, letter in enumerate(signature) if letter == "p"]
        order = sorted(range(len(signature)), key=lambda index: signature[index] == "f")
        self._order = None if order == sorted(order) else order

    def __call__(self, *arguments: Any) -> None:
        words = list(arguments)
        for index in self._pointers:
            words[index] = 0 if words[index] is None else words[index].data_ptr()
        if self._order:
            words = [words[index] for index in self._order]
        own_region = self._generated and arguments[self._pointers[-1]].numel() >= _OWN_REGION_ELEMENTS
        launch = self._pack(*self._header, own_region, *words)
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
