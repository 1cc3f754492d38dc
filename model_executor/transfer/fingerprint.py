"""All that shapes the values in a block, apart from its tokens, images, adapter and salt."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from compilation.cache.factors import library_factors, package_checksum
from compilation.cache.outside_sources import outside_sources
from compilation.inductor import import_object
from compilation.options import code_shaping_values
from kv.layout import StateLayout
from model_executor.config import RunnerConfig
from model_executor.formats.base import Matrix
from model_executor.layers.context import BuildContext
from model_executor.models.base import CausalLM

logger = logging.getLogger(__name__)

_PACKAGES = ("compilation", "kv", "model_executor")
_CHUNK_BYTES = 64 << 20


class Fingerprint:
    """Covers every tensor that its module does not name in `written_by_steps`.

    One that should have been named there thus costs misses and a warning, and never a wrong hit.
    """

    def __init__(
        self, model: CausalLM, context: BuildContext, config: RunnerConfig, layout: StateLayout
    ) -> None:
        self._model, self._context, self._config, self._layout = model, context, config, layout
        self._checksums: dict[str, str] = {}
        self._num_audits = 0

    def take(self) -> bytes:
        """Reads every weight, as a checkpoint's name and size do not say what an update has made of it."""
        self._checksums = self._read(only_buffers=False)
        factors = {
            **_settings(self._model, self._context, self._config),
            "state": self._layout,
            "weights": self._checksums,
        }
        return hashlib.sha256(json.dumps(factors, sort_keys=True, default=str).encode()).digest()

    def audit(self) -> None:
        """Reads the buffers again at the first call, the second, the fourth and so on."""
        self._num_audits += 1
        if self._num_audits.bit_count() > 1:
            return
        found = self._read(only_buffers=True)
        if changed := [path for path, checksum in found.items() if self._checksums.get(path) != checksum]:
            self._checksums |= found
            logger.warning(
                "The model's buffer %s changes, but counts as a weight, so other engines may not find the "
                "blocks that this one stores. Name it in its module's written_by_steps.",
                changed[0],
            )

    def _read(self, only_buffers: bool) -> dict[str, str]:
        checksums, by_place = {}, dict[Any, str]()  # Layers share their rotary table.
        for path, tensor in self._tensors(only_buffers):
            place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            checksums[path] = by_place[place] = by_place.get(place) or _checksum(tensor)
        return checksums

    def _tensors(self, only_buffers: bool) -> Iterator[tuple[str, Tensor]]:
        """The buffers of a matrix are large, and count with the parameters."""
        for path, module in self._model.named_modules():
            if only_buffers and isinstance(module, Matrix):
                continue
            parameters = () if only_buffers else module.named_parameters(recurse=False)
            for name, tensor in (*parameters, *module.named_buffers(recurse=False)):
                if name not in getattr(module, "written_by_steps", ()):
                    # A rotary table may end in spare rows for the positions of images.
                    length = self._context.max_model_len
                    yield f"{path}.{name}".lstrip("."), tensor[:length] if name == "cos_sin" else tensor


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
        "kernels": [context.ops.backend, context.ops.attention_backend, context.ops.panel_width],
        "formats": [
            (name, each.cache_key) for name, each in model.named_modules() if isinstance(each, Matrix)
        ],
        "libraries": libraries,
        "source": [*map(package_checksum, _PACKAGES), outside_sources(outside, ["torch", *_PACKAGES])],
    }


def _checksum(tensor: Tensor) -> str:
    running = xxhash.xxh3_128(f"{tensor.dtype}{tensor.shape}".encode())
    if tensor.numel():
        for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            running.update(chunk.cpu().numpy().data)
    return running.hexdigest()
