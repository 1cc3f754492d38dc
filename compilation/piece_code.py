"""A piece's code as it is stored, and how to make it callable again."""

import ctypes
import linecache
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from compilation import torch_internals
from compilation.cache.entry import checksum
from compilation.native.launch import Launcher, NativeKernel, active_recorder, empty_strided
from compilation.ops.registry import recordable_kernels

# The library of all of a program's C++ kernels.
KERNELS_FILE = "kernels.so"


@dataclass(frozen=True)
class PieceCode:
    """`source` defines `call`, which takes a list of inputs and returns a tuple of outputs."""

    # An Inductor module runs only with Inductor imported; Python runs with torch alone.
    kind: Literal["python", "inductor_module"]
    source: str
    # By the names that the source uses: [symbol, signature], and keys of the program's constants.
    kernels: dict[str, list[str]] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)

    def is_native(self) -> bool:
        """Whether all its work is done in native launches."""
        ops = set(re.findall(r"torch\.ops\.([\w.]+)\(", self.source))
        launches_only = ops <= set(map(str, recordable_kernels)) and "extern_kernels." not in self.source
        return self.kind == "python" and launches_only


class _ExternKernels:
    """Spares a warm start the import of Inductor, for the usual ones."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        usual = name in ("mm", "addmm", "bmm", "baddbmm")
        return getattr(torch, name) if usual else torch_internals.extern_kernel(name)


def _assert_tensor_metadata(
    tensor: Tensor | None, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, op: str = ""
) -> None:
    """Torch 2.14 takes this check of an op's result from Inductor."""
    if tensor is not None:
        if tensor.dtype != dtype:
            raise RuntimeError(f"{op} returned {tensor.dtype}, but its fake promised {dtype}")
        torch_internals.assert_size_stride(tensor, shape, strides, op)


def _direct_while_recording(op: Callable[..., Any]) -> Callable[..., Any]:
    """The way through the dispatcher to the recorder and back would double the time of a capture."""

    def call(*args: Any, **kwargs: Any) -> Any:
        direct = getattr(active_recorder.get(), "needs_only_launches", False)
        return (recordable_kernels[op] if direct else op)(*args, **kwargs)

    return call


# What Python source may use without defining it.
PROVIDED_NAMES = {
    "torch": torch,
    "device": torch.device,
    "math": math,
    "operator": operator,
    "inf": math.inf,
    "nan": math.nan,
    "empty_strided_cpu": empty_strided,
    "reinterpret_tensor": torch_internals.reinterpret_tensor,
    "assert_size_stride": torch_internals.assert_size_stride,
    "assert_tensor_metadata": _assert_tensor_metadata,
    "extern_kernels": _ExternKernels(),
}


@dataclass(frozen=True)
class PieceLoader:
    folder: Path
    constants: Mapping[str, Tensor]
    launcher: Callable[[], Launcher]

    def load(self, code: PieceCode) -> Callable[[list[Any]], Any]:
        constants = {name: self.constants[key] for name, key in code.constants.items()}
        if code.kind == "inductor_module":
            return torch_internals.load_with_inductor(code.source, constants)
        namespace: dict[str, Any] = {**PROVIDED_NAMES, **constants}
        for name, (symbol, signature) in code.kernels.items():
            library = ctypes.CDLL(str(self.folder / KERNELS_FILE))
            namespace[name] = NativeKernel(self.launcher(), library, symbol, signature, name)
        source = code.source
        for op in recordable_kernels:
            if f"torch.ops.{op}(" in source:
                name = str(op).replace(".", "_")
                source = source.replace(f"torch.ops.{op}(", f"{name}(")
                namespace[name] = _direct_while_recording(op)
        filename = f"<compiled piece {checksum(code.source.encode())[:8]}>"
        linecache.cache[filename] = (len(code.source), None, code.source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), namespace)
        return namespace["call"]
