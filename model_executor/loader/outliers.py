"""Finds, from the weights alone, the layers whose keys have a few features far larger than the others."""

import re
from dataclasses import replace

import torch
from torch import nn

from compilation.ops.quantized import SCALE_BYTES
from model_executor.layers.attention import PagedAttention
from model_executor.layers.context import BuildContext
from model_executor.loader.stored import StoredWeights

# Of a layer that makes keys, alone or with the queries and values.
_KEY_BIAS = re.compile(r"\b(k_proj|key|W?qkv\w*|query_key_value|c_attn)\.bias$")
_KEY_WEIGHT = re.compile(r"\b(k_proj|key|W?qkv\w*|query_key_value|c_attn|k_norm|k_layernorm)\.weight$")
_LAYER = re.compile(r"(?:^|\.)(\d+)\.")
_OTHER_TOWER = re.compile("vision|visual|audio")
# Keys are of the order of 1. Beyond these, one feature makes 8-bit steps several times coarser for all.
_LARGEST_BIAS, _LARGEST_RATIO = 16, 8


def largest_key_bias(source: StoredWeights) -> float:
    biases = (source.floats(name) for name in source.headers if _KEY_BIAS.search(name))
    return max((float(bias.abs().max()) for bias in biases if bias.numel()), default=0.0)


def key_outliers(source: StoredWeights) -> tuple[bool, ...]:
    """For each layer that makes keys, in order."""
    found: dict[int, bool] = {}
    for name in source.headers:
        is_bias = _KEY_BIAS.search(name)
        if (
            not (is_bias or _KEY_WEIGHT.search(name))
            or _OTHER_TOWER.search(name)
            or not (layer := _LAYER.search(name))
        ):
            continue
        sizes = source.floats(name).float().abs()
        if sizes.ndim == 2:
            sizes = sizes.norm(dim=0 if "c_attn" in name and len(sizes) < sizes.shape[1] else 1)
        limit = _LARGEST_BIAS if is_bias else _LARGEST_RATIO * sizes.median()
        found[int(layer[1])] = found.get(int(layer[1]), False) or bool(sizes.max() > limit)
    return tuple(found[layer] for layer in sorted(found))


def widen_keys(model: nn.Module, context: BuildContext) -> None:
    """In an 8-bit cache, gives such keys two int8 codes a feature, or else the type of the activations."""
    if context.kv_format.dtype not in ("int8", "uint8"):
        return
    layers, flags = (
        [layer for layer in model.modules() if isinstance(layer, PagedAttention)],
        context.key_outliers,
    )
    ops = context.ops
    has_double_codes = {ops.backend, ops.attention_backend} <= {"cpu", "reference"}
    for layer, is_wide in zip(
        layers, flags if len(flags) == len(layers) else [any(flags)] * len(layers), strict=True
    ):
        if is_wide:
            heads, size, value_size = layer.kv_heads, layer.query_heads[1], layer.value_dim
            dtype = torch.int8 if has_double_codes else context.activation_dtype
            extra = (size + SCALE_BYTES, SCALE_BYTES) if has_double_codes else (0, 0)
            wide = replace(context.kv_format, dtype=str(dtype).removeprefix("torch."), scale_features=extra)
            layer.state = replace(layer.state, tensors=wide.spec(heads, size, value_size).tensors)
