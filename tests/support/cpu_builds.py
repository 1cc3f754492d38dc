"""The builds of the CPU kernels that run here: this machine's own, narrower ones, and emulated ones."""

import contextlib
import functools
import os
import platform
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from compilation.cache.factors import cpu_features
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.ops.bfloat import bfloat_shapes
from model_executor.kernels import cpu
from model_executor.kernels.cpu import library, processor
from model_executor.kernels.cpu.packing import write_bfloat_rows
from tests.support.emulation import on_aarch64
from tests.support.marks import slow


class Build(NamedTuple):
    target: str
    # What the kernels take the processor to have.
    features: str


_HERE = cpu_features().split()
_OTHERS = {
    "skylake": ("avx512_vnni" in _HERE, Build("skylake-avx512", "avx512f avx512bw")),
    "avx512-bf16": ("amx_bf16" in _HERE, Build("native", "avx512f avx512bw avx512_bf16")),
    "haswell": ("avx512f" in _HERE, Build("haswell", "avx2")),
    "x86-64": (platform.machine() == "x86_64", Build("x86-64", "")),
    "amx-model": (True, Build("native", "avx512f amx_bf16 amx_int8")),
    "aarch64": (platform.machine() == "x86_64", Build("aarch64", "asimddp bf16")),
}
BUILDS = [
    pytest.param(Build("native", cpu_features()), id="native"),
    *(slow(build, id=name) for name, (is_wanted, build) in _OTHERS.items() if is_wanted),
]


@contextlib.contextmanager
def in_use(build, cache_root):
    """Yields a loader, as in `load(cpu.load_bfloat, 12, 1)`, which fails if a variant is dropped."""
    cache = CompileCache(CompilationConfig(cache_dir=str(cache_root)))
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        stack.enter_context(mock.patch.dict(library.kernels))
        patch.setattr(library.logger, "warning", lambda text, *values: pytest.fail(text % values))
        patch.setattr(processor, "cpu_features", lambda: build.features)
        patch.setattr(processor, "vector_lanes", functools.cache(processor.vector_lanes.__wrapped__))
        if build is _OTHERS["amx-model"][1]:
            patch.setattr(processor, "_may_use_tiles", lambda: True)
            patch.setattr(processor, "_AMX", processor.Variant("AMX", ("-DAMX", "-DAMX_MODEL")))
        if build.target == "aarch64":
            stack.enter_context(on_aarch64(patch, cache_root.parent / f"aarch64-{os.getpid()}"))
        yield functools.cache(lambda loader, *arguments: loader(cache, *arguments, build.target))


def bfloat_weight(matrix, parts=1, bits=12, group=1):
    """As arguments of `fused_linear`. Memory that the packing leaves alone holds 255."""
    *stack, features, depth = matrix.shape
    shapes = bfloat_shapes(parts, features // parts, depth, cpu.panel_width(), bits)
    weight, spill, *_ = *(torch.full((*stack, *shape), 255, dtype=torch.uint8) for shape in shapes), None
    for index in range(*stack) if stack else [()]:
        write_bfloat_rows(
            matrix[index], weight[index], None if spill is None else spill[index], 0, features // parts
        )
    return {"weight": weight, "scales": spill, "bits": bits, "group": group}
