"""Where a model's weights come from: safetensors files, or a random generator."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.formats.integers import Scheme
from model_executor.formats.rounding import QuantizedMatrix
from model_executor.loader.compressed import compressed_layers

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SCALES = ".weight_scale"
# What compressed-tensors adds to a weight's name.
_QUANTIZED_PARTS = ("", "_packed", "_scale", "_shape", "_zero_point")


class SafetensorsWeights:
    """A quantized layer's codes and scales go by the one name that its weight would have."""

    def __init__(self, checkpoint: Checkpoint, hf_overrides: Mapping[str, Any] | None = None) -> None:
        self._model = checkpoint.name
        self._compressed = compressed_layers(checkpoint, hf_overrides)
        self._files: dict[str, Path] = {}
        matrices = {}
        for path in _weight_files(checkpoint):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    self._files[name] = path
                    header = file.get_slice(name)
                    if len(header.get_shape()) in (2, 3):  # a matrix, or a stack of experts' matrices
                        matrices[name] = _DTYPES.get(header.get_dtype(), torch.float32)
        self._quantized = {name.removesuffix("_scale") for name in self._files if name.endswith(_SCALES)}
        parts = {name + suffix for name in self._quantized for suffix in _QUANTIZED_PARTS}
        self.names = (self._files.keys() - parts) | self._quantized
        # The narrowest type that holds every matrix exactly; config.json can be wrong about it.
        dtypes = {dtype for name, dtype in matrices.items() if name not in parts}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor | QuantizedMatrix:
        scheme = None
        if self._compressed is not None and name in self.names and len(shape) > 1:
            scheme = self._compressed.scheme_of_stored(name.removesuffix(".weight"))
        if (scheme is not None) != (name in self._quantized):
            unlisted = "is not. If it was left out on purpose, add it to quantization_config's ignore list"
            said, stored = ("quantized", unlisted) if scheme else ("not quantized", "is")
            raise CheckpointError(
                f"config.json of {self._model!r} says that {name} is {said}, but in the weights it {stored}"
            )
        if scheme is None:
            return self._read(name, _DTYPES.values(), shape)
        return QuantizedMatrix(self._codes(name, shape, scheme.bits), *self._scales(name, shape, scheme))

    def _codes(self, name: str, shape: tuple[int, ...], bits: int) -> Tensor:
        if f"{name}_packed" not in self._files:
            codes = self._read(name, [torch.int8, *_DTYPES.values()], shape)
            if codes.is_floating_point():
                raise CheckpointError(
                    f"{name} in {self._files[name]} has scales but is still {codes.dtype}; "
                    "save the model compressed"
                )
            if bits == 4 and not -8 <= codes.min() <= codes.max() < 8:
                raise CheckpointError(f"{name} in {self._files[name]} has codes that do not fit 4 bits")
            return codes
        # Each word holds codes from its lowest bits up, offset so that none is negative.
        features, depth = shape
        words = self._read(f"{name}_packed", [torch.int32], (features, -(-depth * bits // 32)))
        fields = words.view(torch.uint8)
        if bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(1)
        return (fields[:, :depth] - 2 ** (bits - 1)).view(torch.int8)

    def _scales(self, name: str, shape: tuple[int, ...], scheme: Scheme) -> tuple[Tensor, int]:
        features, depth = shape
        group = scheme.group or depth
        whole_tensor = [] if scheme.group else [(), (1,)]
        scales = self._read(f"{name}_scale", _DTYPES.values(), (features, -(-depth // group)), *whole_tensor)
        return scales.float().expand(features, -(-depth // group)), group

    def _read(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise CheckpointError(f"the weights of {self._model!r} lack the tensor {name}")
        # One mapping per tensor: a mapping that stayed open would keep a second copy of the model resident.
        with _opened(self._files[name]) as file:
            tensor = file.get_tensor(name)
        if tensor.shape not in shapes:
            raise CheckpointError(
                f"{name} in {self._files[name]} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shapes[0])}"
            )
        if tensor.dtype not in dtypes:
            raise CheckpointError(
                f"{name} in {self._files[name]} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}"
            )
        return tensor


class RandomWeights:
    """For `load_format="dummy"`. Scaled so that activations stay near 1, as a trained model's do."""

    names = ()

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self.dtype = dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        # Drawing is slow, so a large tensor repeats a stretch whose prime length no row divides.
        count = math.prod(shape)
        stretch = torch.empty(min(count, 65_537), dtype=self.dtype, device=self._generator.device)
        bound = shape[-1] ** -0.5
        centre = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0
        stretch.uniform_(centre - bound, centre + bound, generator=self._generator)
        return stretch.repeat(-(-count // len(stretch)))[:count].view(shape)


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    if single := checkpoint.file("model.safetensors"):
        return [single]
    index = checkpoint.read_json("model.safetensors.index.json")
    if index is None:
        raise CheckpointError(
            f"{checkpoint.name!r} has no model.safetensors or model.safetensors.index.json. Pickled weights "
            "(.bin, .pt) can run code and are not loaded; save the model again as safetensors"
        )
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise CheckpointError(f"model.safetensors.index.json of {checkpoint.name!r} has no valid weight_map")
    paths = []
    for shard in sorted(set(shards.values())):
        path = checkpoint.file(shard)
        if path is None:
            raise CheckpointError(
                f"{checkpoint.name!r} lacks {shard}, which its index names; download it again"
            )
        paths.append(path)
    return paths


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from error
