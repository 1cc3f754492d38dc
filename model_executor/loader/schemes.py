"""Which format each layer gets, from the user's options or the checkpoint."""

import pkgutil
import re
from dataclasses import replace

import torch

from compilation.errors import ConfigError
from compilation.ops.quantized import BLOCK, FP8_BLOCK
from model_executor.config import RunnerConfig
from model_executor.formats.base import Format, FormatOf
from model_executor.formats.integers import Scheme
from model_executor.formats.registry import ADDED_FORMATS, STORED_METHODS
from model_executor.kernels.cpu.processor import has_integer_dots
from model_executor.loader.published import FP8

_INT8 = Scheme(8, 128, "float16", True)
_INT4 = Scheme(4, BLOCK, "int16", True, balanced=True, scaling="nested")
_INT4_HEAD = Scheme(6, BLOCK // 2, "int16", True, scaling="nested_halves")
# The first matmul of an MLP has half of a model's weights, and loses the least for each bit that it lacks.
_MLP_INPUT = re.compile(r"\.(gate_proj|up_proj|gate_up_proj|w1|w3|fc1|c_fc|fc_in|dense_h_to_4h)$")
_FP8_CAPABILITY = (8, 9)


def choose_formats(config: RunnerConfig, method: str | None, stored: FormatOf | None) -> FormatOf | None:
    """`method` and `stored` are the checkpoint's own. None means that nothing is quantized."""
    options, asked = config.model, config.model.quantization
    if asked in ("int8", "int4") and stored is None:
        return _with_activations(config, _while_loading(asked, options.quantization_group_size))
    if options.quantization_group_size is not None:
        raise ConfigError("quantization_group_size is for quantization int8 or int4, of unquantized weights")
    if asked is not None and STORED_METHODS.get(asked, "") != method:
        if stored is not None:
            raise ConfigError(
                f"{options.model!r} is quantized already, with {method}; leave quantization out"
            )
        if asked == "fp8":
            return _with_activations(
                config, lambda layer: None if is_router(layer) or layer == "lm_head" else FP8
            )
        if asked in ADDED_FORMATS:
            added = pkgutil.resolve_name(ADDED_FORMATS[asked])
            return lambda layer: None if is_router(layer) else added
        raise ConfigError(
            f"{options.model!r} is no {asked} checkpoint; to quantize it, choose int8, int4 or fp8"
        )
    if stored is None and options.quantize_activations:
        raise ConfigError("quantize_activations needs quantized weights; set quantization too")
    return stored and _with_activations(config, stored)


def _while_loading(name: str, group: int | None) -> FormatOf:
    if group is not None and group % BLOCK:
        raise ConfigError(f"quantization_group_size must be a multiple of {BLOCK}; got {group}")
    if name == "int8":
        return lambda layer: None if is_router(layer) else replace(_INT8, group=group or _INT8.group)
    usual = (
        _INT4
        if group in (None, BLOCK)
        else replace(_INT4, group=group, scale_dtype="float16", scaling="plain")
    )

    def format_of(layer: str) -> Scheme | None:
        if layer == "lm_head":  # Its errors reach the logits undamped, and a tied one is the embedding too.
            return _INT4_HEAD
        return None if is_router(layer) else usual if _MLP_INPUT.search(layer) else replace(usual, bits=5)

    return format_of


def is_router(layer: str) -> bool:
    """It stays in floating point: it is tiny, and a near tie there changes which experts run."""
    return bool(re.search(r"\.(gate|router)(\.\w+)?$", layer))


def _with_activations(config: RunnerConfig, allowed: FormatOf) -> FormatOf:
    """Unless the user decides, inputs are rounded where the scheme allows it and this device gains."""
    asked, is_cuda = config.model.quantize_activations, config.device.device == "cuda"

    def format_of(layer: str) -> Format | None:
        if not isinstance(scheme := allowed(layer), Scheme):
            return scheme
        if scheme.levels != "e4m3":
            gains = scheme.rounds_inputs and not is_cuda and has_integer_dots()
            return replace(scheme, rounds_inputs=gains if asked is None else asked)
        has_cores = is_cuda and torch.cuda.get_device_capability() >= _FP8_CAPABILITY
        is_possible = (
            has_cores if is_cuda else config.kernel.kernel_backend != "cpu"
        ) and not scheme.group % FP8_BLOCK
        if asked and not is_possible:
            raise ConfigError(
                "quantize_activations with FP8 weights takes a GPU of sm_89 or later, and scales for "
                f"{FP8_BLOCK} inputs or more; leave it out"
            )
        gains = scheme.rounds_inputs and has_cores and is_possible and config.model.dtype != "float32"
        return replace(scheme, rounds_inputs=gains if asked is None else asked)

    return format_of
