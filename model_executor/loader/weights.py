"""Where a model's weights come from: safetensors files, or a random generator."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class SafetensorsWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = checkpoint.name
        self._files: dict[str, Path] = {}
        self.names = self._files.keys()
        matrix_dtypes = set()
        for path in _weight_files(checkpoint):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    self._files[name] = path
                    header = file.get_slice(name)
                    if len(header.get_shape()) in (2, 3):  # a matrix, or a stack of experts' matrices
                        matrix_dtypes.add(_DTYPES.get(header.get_dtype(), torch.float32))
        # The narrowest type that holds every matrix exactly; config.json can be wrong about it.
        self.dtype = matrix_dtypes.pop() if len(matrix_dtypes) == 1 else torch.float32

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise CheckpointError(f"the weights of {self._model!r} lack the tensor {name}")
        # One mapping per tensor: a mapping that stayed open would keep a second copy of the model resident.
        with _opened(self._files[name]) as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} in {self._files[name]} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if tensor.dtype not in _DTYPES.values():
            raise CheckpointError(
                f"{name} in {self._files[name]} is {tensor.dtype}; only 16- and 32-bit floats are supported"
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
