"""Runs the CPU kernels for aarch64 under qemu. Tensors are copied there and back."""

import contextlib
import functools
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from compilation.native import build
from compilation.native.launch import NativeKernel
from model_executor.kernels.cpu import library

_COMPILER, _EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_SHARED_BYTES, _LAUNCH_BYTES = 1 << 28, 4096


def cross_compiler():
    if not (shutil.which(_COMPILER) and shutil.which(_EMULATOR)):
        pytest.fail("the kernels for Arm are tested with: apt install g++-aarch64-linux-gnu qemu-user")
    return _COMPILER


class Emulator:
    def __init__(self, folder):
        self._folder, native = folder, Path(build.__file__).parent
        sources = [
            Path(__file__).with_name("emulated_kernels.cpp"),
            native / "launcher.cpp",
            native / "team.cpp",
        ]
        self.memory = torch.from_file(
            str(folder / "memory"), shared=True, size=_SHARED_BYTES, dtype=torch.uint8
        )
        command = [_EMULATOR, "-L", "/usr/aarch64-linux-gnu", _compiled(folder, *sources), folder / "memory"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address = int(self.process.stdout.readline())

    def ask(self, verb, word, path="-"):
        print(verb, word, path, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def run(self, launch):
        self.memory[: len(launch)] = torch.frombuffer(bytearray(launch), dtype=torch.uint8)
        if self.ask("run", len(launch)):
            raise RuntimeError(self.process.stdout.readline())

    def load_library(self, kind, sources, cache, target, defines, self_check):
        path = _compiled(
            self._folder, "-shared", *defines, *(each for each in sources if each.suffix == ".cpp")
        )
        assert not self_check or self.ask("call", "passes_self_check", path)
        return path

    def bind(self, cache, path, signatures, suffix=""):
        for name, letters in signatures.items():
            library.kernels[name + suffix] = _Kernel(
                self, {name: self.ask("find", name, path)}, name, letters
            )


class _Kernel(NativeKernel):
    def __call__(self, *arguments):
        emulator, copies, end = self._launcher, {}, _LAUNCH_BYTES

        def placed(tensor):
            nonlocal end
            if (start := (storage := tensor.untyped_storage()).data_ptr()) not in copies:
                ours = torch.empty(0, dtype=torch.uint8).set_(storage)
                copies[start] = ours, emulator.memory[end : end + len(ours)].copy_(ours)
                end += len(ours) + -len(ours) % 64
            address = emulator.address + copies[start][1].storage_offset() + tensor.data_ptr() - start
            return SimpleNamespace(data_ptr=lambda: address)

        super().__call__(*(placed(each) if isinstance(each, torch.Tensor) else each for each in arguments))
        for ours, theirs in copies.values():
            ours.copy_(theirs)


@functools.cache
def _compiled(folder, *words):
    path = folder / str(len(list(folder.iterdir())))
    subprocess.run([cross_compiler(), *build._FLAGS, "-march=armv8.6-a", *words, "-o", path], check=True)
    return path


@contextlib.contextmanager
def on_aarch64(patch, folder):
    folder.mkdir(exist_ok=True)
    emulator = Emulator(folder)
    patch.setattr(library, "load_library", emulator.load_library)
    patch.setattr(library, "_bind", emulator.bind)
    with emulator.process:
        yield
