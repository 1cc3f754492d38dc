"""What every reader of a checkpoint gives: the formats of its layers, and its weights by name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError, TensorHeader
from model_executor.formats.base import Format
from model_executor.formats.codes import Quantized, in_floats
from model_executor.layers.context import Target

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.(gate|up|down)_proj$")


@dataclass(frozen=True)
class StoredLayers:
    """The formats that a checkpoint's layers come in."""

    method: str
    # What may stand before our layers' names.
    prefixes: tuple[str, ...]
    # The checkpoint's name for the layer that we call lm_head.
    head: str

    def spellings(self, name: str) -> list[str]:
        return [prefix + name for prefix in self.prefixes] + [self.head] * (name == "lm_head")

    def format_of(self, name: str) -> Format | None:
        raise NotImplementedError

    def block_features_of(self, weight: str) -> int:
        """How many features share a scale of FP8. `weight` has the checkpoint's prefix."""
        raise NotImplementedError

    def format_of_stored(self, name: str) -> Format | None:
        """`name` has the checkpoint's prefix."""
        return self.format_of(self.without_prefix(name))

    def without_prefix(self, name: str) -> str:
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len)


@dataclass(frozen=True, kw_only=True)
class ListedLayers(StoredLayers):
    """For a checkpoint whose tensors tell."""

    formats: Mapping[str, Format] = field(default_factory=dict)
    # Of the matrices that are not listed, unless their headers decide.
    dtype: torch.dtype | None = None
    # Whether GPTQ's zero points are stored less one, as in its first version.
    lowers_zeros: bool = False
    block_features: int = 1

    def block_features_of(self, weight: str) -> int:
        return self.block_features

    def format_of(self, name: str) -> Format | None:
        stacked = _ONE_EXPERT.sub(lambda found: ".down_proj" if found[1] == "down" else ".gate_up_proj", name)
        spellings = (*self.spellings(name), name, *self.spellings(stacked))
        return next((self.formats[each] for each in spellings if each in self.formats), None)


@dataclass(frozen=True, kw_only=True)
class UniformLayers(StoredLayers):
    """For random weights in the format that a config declares."""

    of: Callable[[str], Format | None]

    def format_of(self, name: str) -> Format | None:
        return self.of(name)


class StoredWeights:
    """A quantized layer's codes and scales go by the one name that its weight would have."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: StoredLayers | None,
        headers: dict[str, TensorHeader],
        dtype: torch.dtype,
    ) -> None:
        self._checkpoint_name, self.layers, self.headers, self.dtype = checkpoint.name, layers, headers, dtype
        self.names = set(headers)
        self._aliases: dict[str, str] = {}

    def format_of(self, layer: str) -> Format | None:
        return self.layers.format_of(layer) if self.layers else None

    def get(self, name: str, target: Target) -> Tensor | Quantized:
        """Checks its shape and its values."""
        return self._get(self._aliases.get(name, name), target)

    def _get(self, name: str, target: Target) -> Tensor | Quantized:
        raise NotImplementedError

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        return in_floats(self.get(name, Target(name, shape or self.headers[name].shape, print)))

    def tie(self, first: str, second: str) -> None:
        """If only one of the two is stored, it stands for both."""
        for stored, other in ((first, second), (second, first)):
            if stored in self.headers and other not in self.names:
                self._aliases[other] = stored
                self.names.add(other)

    def differ(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        """Whether both tensors are stored, with other values."""
        if first not in self.names or second not in self.names:
            return False
        one, other = (self.floats(name, shape).flatten() for name in (first, second))
        if one.dtype == other.dtype and one.nbytes % 8 == 0:  # whole words compare several times faster
            one, other = one.view(torch.int64), other.view(torch.int64)
        return not torch.equal(one, other)

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.headers:
            raise CheckpointError(f"the weights of {self._checkpoint_name!r} lack the tensor {name}")
        if (stored := self.headers[name].shape) != shape:
            raise CheckpointError(
                f"{name} in {self._checkpoint_name} has the shape {list(stored)}, "
                f"but the model needs {list(shape)}"
            )
