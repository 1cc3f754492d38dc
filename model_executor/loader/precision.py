"""The types, kernels and cache encoding that an engine runs with."""

import importlib
import logging
import os
import shutil
from dataclasses import dataclass, replace

import torch

from compilation.errors import CompilerNotFoundError, ConfigError
from compilation.ops import OpSet
from compilation.ops.cache import EXPONENT_FEATURES
from compilation.ops.quantized import SCALE_BYTES
from kv.specs import KeyValueFormat
from model_executor.attention.backends import get_attention_backend
from model_executor.config import RunnerConfig
from model_executor.kernels import cpu
from model_executor.kernels.cpu import processor
from model_executor.platforms import detect_platform

logger = logging.getLogger(__name__)

# Beside a bias this large, float16 has steps of 1/64 for what tells keys apart, which is of the order of 1.
_LARGEST_FLOAT16_KEY_BIAS = 16


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    activations: torch.dtype
    cache: torch.dtype


def choose_precision(config: RunnerConfig, stored: torch.dtype) -> Precision:
    """`stored` is the type of the checkpoint's matrices."""
    wide = config.model.weight_dtype == "float32"
    if wide and follows_checkpoint(config):
        stored = torch.float32
    precision, cache = _precision_of_dtype(config, stored), config.cache.kv_cache_dtype
    if wide and precision.weights != torch.float32:
        raise ConfigError(
            f'weight_dtype="float32" does not go with a model that runs in {precision.weights}; '
            'set dtype="float32" too'
        )
    if cache == "auto":
        return precision
    return replace(precision, cache=torch.uint8 if cache == "fp8" else getattr(torch, cache))


def follows_checkpoint(config: RunnerConfig) -> bool:
    """Whether weights keep the checkpoint's type, though sums are in fp32."""
    return _widens(config) and config.model.dtype in ("auto", "float32")


def bfloat_bits(config: RunnerConfig) -> int:
    asked = config.kernel.compress_weights
    return 12 if (processor.gains_from_12_bits() if asked is None else asked) else 16


def multiplies_in_bfloat(config: RunnerConfig) -> bool:
    """Of bf16 weights on the CPU kernels."""
    is_allowed = config.model.dtype != "float32" and config.model.quantize_activations is not False
    return is_allowed and config.kernel.kernel_backend == "cpu" and processor.has_bfloat_dots()


def may_multiply_in_int16(config: RunnerConfig, weights: torch.dtype) -> bool:
    """For a model that never decodes, whose matmuls are thus limited by arithmetic."""
    options = config.model
    if options.dtype != "auto" or options.weight_dtype == "float32" or options.quantize_activations is False:
        return False
    # Without AMX, bf16 is hardly faster, and ten times less exact.
    has_faster = weights == torch.bfloat16 and processor.has_bfloat_tiles()
    return config.kernel.kernel_backend == "cpu" and processor.gains_from_int16() and not has_faster


def _widens(config: RunnerConfig) -> bool:
    return config.device.device == "cpu" and config.kernel.kernel_backend != "triton"


def _precision_of_dtype(config: RunnerConfig, stored: torch.dtype) -> Precision:
    asked = None if config.model.dtype == "auto" else getattr(torch, config.model.dtype)
    if _widens(config):
        # Widening in registers is exact, so 16-bit weights give the fp32 result at half the bytes.
        weights = stored if asked in (None, torch.float32) else asked
        return Precision(weights, torch.float32, cache=asked or torch.float16)
    automatic = detect_platform(config.device.device).auto_dtype(str(stored).removeprefix("torch."))
    dtype = asked or getattr(torch, automatic)
    return Precision(dtype, dtype, dtype)


def choose_ops(config: RunnerConfig) -> OpSet:
    backend = config.kernel.kernel_backend or "reference"
    attention = get_attention_backend(config.attention.attention_backend or "reference")
    if attention.module:
        importlib.import_module(attention.module)
    if config.device.device == "cuda" and "triton" in (backend, attention.name):
        _require_c_compiler()
    if backend == "triton":
        importlib.import_module("model_executor.kernels.triton")
    return OpSet(
        backend,
        attention.name,
        config.compilation.enabled_custom_ops(),
        panel_width=cpu.panel_width() if backend == "cpu" else None,
    )


def _require_c_compiler() -> None:
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise CompilerNotFoundError(
            "Triton builds its launchers with a C compiler, and none was found. Install one (on Debian: "
            "apt install g++) or name it in CC; -O0 (optimization_level=0) runs without."
        )


def choose_kv_format(config: RunnerConfig, dtype: torch.dtype, key_bias: float) -> KeyValueFormat:
    """`key_bias` is the largest magnitude in any bias of the keys."""
    attention = get_attention_backend(config.attention.attention_backend or "reference")
    kernels = config.kernel.kernel_backend
    # The references take any layout; the other kernels write just one.
    heads_first = attention.heads_first if kernels == "reference" else kernels == "cpu"
    if attention.module and attention.heads_first != heads_first:
        raise ValueError(
            f"attention_backend {attention.name} cannot read the cache layout that kernel_backend {kernels} "
            "writes; set kernel_backend to reference."
        )
    assert config.cache.block_size is not None
    scale_features = (SCALE_BYTES, SCALE_BYTES) if dtype.itemsize == 1 else (0, 0)
    if dtype == torch.float16 and _widens(config):  # fp32 activations may lie outside its range
        is_default = config.model.dtype == config.cache.kv_cache_dtype == "auto"
        if is_default and key_bias > _LARGEST_FLOAT16_KEY_BIAS:
            logger.info("The KV cache is float32, as a bias of %.0f would blur keys in float16.", key_bias)
            dtype = torch.float32
        elif attention.reads_exponents:
            scale_features = (EXPONENT_FEATURES, 0)
        elif is_default:
            logger.info("The KV cache is float32, as float16 could clip with the %s backend.", attention.name)
            dtype = torch.float32
    return KeyValueFormat(
        config.cache.block_size, str(dtype).removeprefix("torch."), heads_first, scale_features
    )
