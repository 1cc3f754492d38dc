"""Where a model's weights come from: a checkpoint's files, or a random generator."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from model_executor.checkpoint import QUANTIZED, Checkpoint, CheckpointError, TensorHeader
from model_executor.checkpoint.pickles import is_pickle
from model_executor.checkpoint.quantization import as_weights, declared_quantization, unsupported
from model_executor.config import RunnerConfig
from model_executor.formats.base import Format
from model_executor.formats.codes import Quantized
from model_executor.formats.integers import Scheme
from model_executor.layers.context import Target
from model_executor.loader.compressed import compressed_layers
from model_executor.loader.decoders import decode, input_order
from model_executor.loader.files import TensorFiles
from model_executor.loader.published import declared_scheme, published_layers
from model_executor.loader.schemes import is_router
from model_executor.loader.stored import (
    FLOAT_DTYPES,
    ListedLayers,
    StoredLayers,
    StoredWeights,
    UniformLayers,
)
from model_executor.loader.targets import check_values
from model_executor.models.hf_config import HFConfig
from model_executor.models.registry import model_class
from model_executor.models.spec import ModelSpec


def stored_layers(checkpoint: Checkpoint, config: RunnerConfig, spec: ModelSpec) -> StoredLayers | None:
    """None for a checkpoint that is not quantized. It fetches no more than headers."""
    prefixes, head = model_class(spec).checkpoint_prefixes, "lm_head"
    _require_load_format(checkpoint, config.load.load_format)
    if checkpoint.gguf_files:
        from model_executor.loader.gguf_weights import gguf_layers

        return gguf_layers(checkpoint, prefixes, config.model.dtype == "float32")
    declared = HFConfig(declared_quantization(checkpoint, config.model.hf_overrides), checkpoint.name)
    if not declared.values:
        return None
    if (recipe := spec.recipe) is not None and recipe.head:
        (head,) = recipe.head["weights"]
        head = recipe.renamed.get(head, head).removesuffix(".weight")
    if (method := declared.get("quant_method")) == "compressed-tensors":
        return compressed_layers(checkpoint, declared, spec, prefixes, head)
    if config.load.load_format != "dummy":
        return published_layers(checkpoint, declared, prefixes, head)
    usual = declared_scheme(checkpoint.name, declared)

    def format_of(name: str) -> Scheme | None:
        is_spared = name == "lm_head" or is_router(name) or (method == "mxfp4" and ".experts." not in name)
        return None if is_spared else usual

    return UniformLayers(method, prefixes, head, of=format_of)


def _require_load_format(checkpoint: Checkpoint, asked: str) -> None:
    if asked not in ("auto", "dummy"):
        files = checkpoint.gguf_files or checkpoint.weight_files()[0]
        found = "gguf" if checkpoint.gguf_files else "pt" if any(map(is_pickle, files)) else "safetensors"
        if found != asked:
            raise CheckpointError(
                f"load_format is {asked}, but {checkpoint.name!r} has {files[0]}; leave it out"
            )


def open_weights(checkpoint: Checkpoint, layers: StoredLayers | None) -> StoredWeights:
    if not checkpoint.gguf_files:
        return TensorWeights(checkpoint, layers)
    from model_executor.loader.gguf_weights import GGUFWeights

    assert isinstance(layers, ListedLayers)
    return GGUFWeights(checkpoint, layers)


def matrix_dtype(headers: Mapping[str, TensorHeader]) -> torch.dtype:
    """The narrowest type that holds every matrix exactly; config.json can be wrong about it."""
    dtypes = {
        FLOAT_DTYPES.get(header.dtype, torch.float32)
        for header in headers.values()
        # Experts may be stacked.
        if len(header.shape) in (2, 3) and header.dtype not in ("BOOL", "U8", "I64", QUANTIZED)
    }
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


class TensorWeights(StoredWeights):
    """From safetensors or pickles."""

    def __init__(self, checkpoint: Checkpoint, layers: StoredLayers | None = None) -> None:
        self._files = TensorFiles(checkpoint)
        headers = as_weights(self._files.headers, checkpoint.packed_bits)
        super().__init__(checkpoint, layers, headers, matrix_dtype(headers))

    def format_of(self, layer: str) -> Format | None:
        """Only the tensors tell whether a layer's inputs are reordered."""
        if self.layers and isinstance(scheme := self.layers.format_of(layer), Scheme):
            for name in self.layers.spellings(layer):
                if (order := input_order(self._files, f"{name}.weight", scheme.group)) is not None:
                    if ".experts." in name:
                        raise unsupported(self._checkpoint_name, "activation order in its experts")
                    return replace(scheme, order=zlib.crc32(order.numpy().tobytes()) + 1)
        return super().format_of(layer)

    def _get(self, name: str, target: Target) -> Tensor | Quantized:
        scheme, shape = None, target.shape
        if self.layers is not None and name in self.names and len(shape) > 1 and target.may_be_quantized:
            scheme = self.layers.format_of_stored(name.removesuffix(".weight"))
        if (scheme is not None) != (name in self.headers and self.headers[name].dtype == QUANTIZED):
            unlisted = "is not. If it was left out on purpose, add it to quantization_config's ignore list"
            said, stored = ("quantized", unlisted) if scheme else ("not quantized", "is")
            raise CheckpointError(
                f"config.json of {self._checkpoint_name!r} says that {name} is {said}, "
                f"but in the weights it {stored}"
            )
        if self.layers is not None and isinstance(scheme, Scheme):
            return decode(self._files, self.layers, name, shape, scheme)
        tensor = self._files.checked(name, None, shape)
        check_values(self._files.place_of(name), tensor, target)
        return tensor


class RandomWeights:
    """For `load_format="dummy"`. Scaled so that activations stay near 1, as a trained model's do."""

    names = ()

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        # Not the engine's seed, since replicas with different seeds must hold one model.
        self._generator = torch.Generator(device).manual_seed(0)

    def get(self, name: str, target: Target) -> Tensor:
        # Drawing is slow, so a large tensor repeats a stretch whose prime length no row divides.
        shape, count = target.shape, math.prod(target.shape)
        stretch = torch.empty(min(count, 65_537), dtype=self.dtype, device=self._generator.device)
        bound = shape[-1] ** -0.5 if shape else 1.0
        centre = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0
        stretch.uniform_(centre - bound, centre + bound, generator=self._generator)
        return stretch.repeat(-(-count // len(stretch)))[:count].view(shape)


Source = StoredWeights | RandomWeights
