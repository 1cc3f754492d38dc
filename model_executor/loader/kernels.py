"""Which of the CPU's kernel libraries a model calls."""

import functools
from collections.abc import Callable

from torch import nn

from compilation.cache.store import CompileCache
from model_executor.formats.base import Matrix
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.formats.floats import PackedMatrix
from model_executor.formats.int16 import Int16Matrix
from model_executor.formats.integers import IntegerMatrix
from model_executor.kernels import cpu
from model_executor.layers.attention import EncoderAttention
from model_executor.layers.context import BuildContext, state_layout
from model_executor.layers.recurrent import CausalConv, Scan

Loader = Callable[[CompileCache], None]


def packing_libraries(model: nn.Module) -> list[Loader]:
    """Those without which its weights cannot be written."""
    return [cpu.load_bfloat_packing] * any(isinstance(part, BFloatMatrix) for part in model.modules())


def step_libraries(model: nn.Module, context: BuildContext) -> list[Loader]:
    """The slowest to build come first. One that only a pass or a plugin calls is built at its first call."""
    parts, ops = list(model.modules()), context.ops
    loaders: list[Loader] = []

    def has(*kinds: type) -> bool:
        return any(isinstance(part, kinds) for part in parts)

    for bits in sorted({part.bits for part in parts if isinstance(part, IntegerMatrix) and part.is_fused}):
        loaders.append(functools.partial(cpu.load_quantized, bits=bits))
    for bits, group in sorted({(part.bits, part.group) for part in parts if isinstance(part, BFloatMatrix)}):
        loaders.append(functools.partial(cpu.load_bfloat, bits=bits, group=group))
    loaders += [cpu.load_int16] * has(Int16Matrix)
    if has(PackedMatrix):
        loaders.append(cpu.load_floats)
    if ops.attention_backend == "cpu" and (dtypes := _cache_dtypes(model)):
        loaders.append(functools.partial(cpu.load_attention, dtypes=dtypes))
    if "cpu" in (ops.backend, ops.attention_backend):
        loaders += [cpu.load_recurrent] * has(CausalConv, Scan) + [cpu.load_encoder] * has(EncoderAttention)
    if ops.backend == "cpu":
        loaders.append(cpu.load_rows)
        loaders += [cpu.load_experts] * any(isinstance(part, Matrix) and part.stack for part in parts)
    return loaders


def _cache_dtypes(model: nn.Module) -> set[str]:
    layers = state_layout(model).layers
    return {tensor.dtype for layer in layers if layer.block_size for tensor in layer.tensors}
