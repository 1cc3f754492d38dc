"""Which format each layer gets, from the user's options or the checkpoint."""

import pkgutil
import re
from dataclasses import replace

from compilation.errors import ConfigError
from compilation.ops.quantized import BLOCK
from model_executor.config import RunnerConfig
from model_executor.formats.base import FormatOf
from model_executor.formats.integers import Scheme
from model_executor.formats.registry import ADDED_FORMATS
from model_executor.kernels.cpu.processor import has_integer_dots
from model_executor.loader.compressed import SchemeOf

_SCHEMES = {"int8": Scheme(8, 128, "float16", True), "int4": Scheme(4, BLOCK, "float16", True, balanced=True)}


def choose_formats(config: RunnerConfig, stored: SchemeOf | None) -> FormatOf | None:
    """`stored` has the checkpoint's own, if it comes quantized. None means that nothing is quantized."""
    options = config.model
    if options.quantization in _SCHEMES and stored is None:
        return _with_activations(
            config, _while_loading(options.quantization, options.quantization_group_size)
        )
    if options.quantization_group_size is not None:
        raise ConfigError("quantization_group_size is for quantization int8 or int4, of unquantized weights")
    if stored is None:
        if options.quantization in ADDED_FORMATS:
            added = pkgutil.resolve_name(ADDED_FORMATS[options.quantization])
            return lambda layer: None if _is_router(layer) else added
        if options.quantization is not None:
            raise ConfigError(
                f"{options.model!r} is no compressed-tensors checkpoint; to quantize it, choose int8 or int4"
            )
        if options.quantize_activations:
            raise ConfigError("quantize_activations needs quantized weights; set quantization too")
        return None
    if options.quantization not in (None, "compressed-tensors"):
        raise ConfigError(f"{options.model!r} is quantized already; leave quantization out")
    return _with_activations(config, stored)


def _while_loading(name: str, group: int | None) -> SchemeOf:
    if group is not None and group % BLOCK:
        raise ConfigError(f"quantization_group_size must be a multiple of {BLOCK}; got {group}")
    usual = replace(_SCHEMES[name], group=group or _SCHEMES[name].group)
    # Its errors reach the logits undamped, and a tied one is the embedding too.
    head = usual if usual.bits == 8 else _SCHEMES["int8"]
    return lambda layer: None if _is_router(layer) else head if layer == "lm_head" else usual


def _is_router(layer: str) -> bool:
    """It stays in floating point: it is tiny, and a near tie there changes which experts run."""
    return bool(re.search(r"\.(gate|router)(\.\w+)?$", layer))


def _with_activations(config: RunnerConfig, allowed: SchemeOf) -> SchemeOf:
    """Unless the user decides, inputs are rounded where the scheme allows it and this processor gains."""
    asked = config.model.quantize_activations

    def scheme_of(layer: str) -> Scheme | None:
        if (scheme := allowed(layer)) is None:
            return None
        gains = config.device.device == "cpu" and has_integer_dots()
        return replace(scheme, int8_activations=scheme.int8_activations and gains if asked is None else asked)

    return scheme_of
