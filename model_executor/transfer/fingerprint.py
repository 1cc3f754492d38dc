"""All that shapes the values in a block, apart from its tokens, images, adapter and salt."""

import dataclasses
import hashlib
import json
from typing import Any

import torch
import xxhash
from torch import Tensor

from compilation.cache.factors import library_factors, package_checksum
from compilation.cache.outside_sources import outside_sources
from compilation.inductor import import_object
from compilation.options import code_shaping_values
from compilation.program import module_state
from kv.layout import StateLayout
from model_executor.config import RunnerConfig
from model_executor.formats.base import Matrix
from model_executor.layers.context import BuildContext
from model_executor.models.base import CausalLM

_PACKAGES = ("compilation", "kv", "model_executor")
# They hold whichever adapters are in use.
_ADAPTER_SLOTS = ("row_slots", "lora_ranks", "lora_down", "lora_up")
_CHUNK_BYTES = 64 << 20


def fingerprint(model: CausalLM, context: BuildContext, config: RunnerConfig, layout: StateLayout) -> bytes:
    """Reads every weight, as a checkpoint's name and size do not say what an update has made of it."""
    factors = {
        **_settings(model, context, config),
        "state": layout,
        "weights": _weights_checksums(model, context),
    }
    return hashlib.sha256(json.dumps(factors, sort_keys=True, default=str).encode()).digest()


def _settings(model: CausalLM, context: BuildContext, config: RunnerConfig) -> dict[str, Any]:
    options, compilation = code_shaping_values(config), config.compilation
    # Engines that prefill and that decode batch differently. So do two steps of one, which share blocks too.
    del options["max_num_batched_tokens"]
    for name in ("compile_sizes", "compile_ranges_endpoints"):
        del options["compilation"][name]
    libraries = library_factors(context.device)
    libraries.pop("gpu_index", None)
    hooks = [*compilation.custom_passes, *compilation.inductor_passes.values()]
    outside = [*{type(part) for part in model.modules()}, *(import_object(path, "pass") for path in hooks)]
    recipe = model.spec.recipe
    return {
        "options": options,
        "architecture": [
            type(model).__qualname__,
            dataclasses.replace(model.spec, recipe=None, pooling=None),
        ],
        "recipe": recipe and [recipe.program_text(), *map(_checksum, recipe.constants.values())],
        "arithmetic": [context.weight_dtype, context.activation_dtype, context.multiplies_in_bfloat],
        "formats": [
            (name, each.cache_key) for name, each in model.named_modules() if isinstance(each, Matrix)
        ],
        "libraries": libraries,
        "source": [*map(package_checksum, _PACKAGES), outside_sources(outside, ["torch", *_PACKAGES])],
    }


def _weights_checksums(model: CausalLM, context: BuildContext) -> dict[str, str]:
    """Of all tensors but those that steps write. One that is unknown costs a miss, and no wrong hit."""
    images, checksums = context.images, {}
    of_images = set(map(id, (images.is_image, images.ahead, *images.levels))) if images else set()
    for path, tensor in module_state(model).items():
        name = path.rpartition(".")[2]
        if name not in _ADAPTER_SLOTS and id(tensor) not in of_images:
            # A rotary table may end in spare rows for the positions of images.
            checksums[path] = _checksum(tensor[: context.max_model_len] if name == "cos_sin" else tensor)
    return checksums


def _checksum(tensor: Tensor) -> str:
    running = xxhash.xxh3_128(f"{tensor.dtype}{tensor.shape}".encode())
    if tensor.numel():
        for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            running.update(chunk.cpu().numpy().data)
    return running.hexdigest()
