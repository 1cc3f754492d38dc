"""Where a model's weights come from: safetensors files, or a random generator."""

import math
import re
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError, TensorHeader
from model_executor.formats.integers import Scheme
from model_executor.formats.rounding import QuantizedMatrix
from model_executor.layers.context import Target
from model_executor.loader.compressed import CompressedLayers
from model_executor.loader.files import TensorFiles
from model_executor.loader.targets import check_values

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SCALES = ".weight_scale"
# What compressed-tensors adds to a weight's name.
_QUANTIZED_PARTS = ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")
# Of a layer that makes keys, alone or with the queries and values.
_KEY_BIAS = re.compile(r"\b(k_proj|key|W?qkv\w*|query_key_value|c_attn)\.bias$")


def quantized_weights(names: Iterable[str]) -> set[str]:
    return {name.removesuffix("_scale") for name in names if name.endswith(_SCALES)}


def _unquantized(headers: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    parts = {name + suffix for name in quantized_weights(headers) for suffix in _QUANTIZED_PARTS}
    return {name: header for name, header in headers.items() if name not in parts}


def matrix_dtype(headers: Mapping[str, TensorHeader]) -> torch.dtype:
    """The narrowest type that holds every matrix exactly; config.json can be wrong about it."""
    dtypes = {
        _DTYPES.get(header.dtype, torch.float32)
        for header in _unquantized(headers).values()
        if len(header.shape) in (2, 3) and header.dtype not in ("BOOL", "U8", "I64")  # experts may be stacked
    }
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


class SafetensorsWeights:
    """A quantized layer's codes and scales go by the one name that its weight would have."""

    def __init__(self, checkpoint: Checkpoint, compressed: CompressedLayers | None = None) -> None:
        self._model = checkpoint.name
        self._compressed = compressed
        self._files = TensorFiles(checkpoint)
        self._entries = self._files.entries
        self._quantized = quantized_weights(self._entries)
        headers = {name: entry.header for name, entry in self._entries.items()}
        self.names, self.dtype = _unquantized(headers).keys() | self._quantized, matrix_dtype(headers)

    def get(self, name: str, target: Target) -> Tensor | QuantizedMatrix:
        scheme, shape = None, target.shape
        if self._compressed is not None and name in self.names and len(shape) > 1:
            scheme = self._compressed.scheme_of_stored(name.removesuffix(".weight"))
        if (scheme is not None) != (name in self._quantized):
            unlisted = "is not. If it was left out on purpose, add it to quantization_config's ignore list"
            said, stored = ("quantized", unlisted) if scheme else ("not quantized", "is")
            raise CheckpointError(
                f"config.json of {self._model!r} says that {name} is {said}, but in the weights it {stored}"
            )
        if scheme is None:
            tensor = self._read(name, None, shape)
            check_values(self._place_of(name), tensor, target)
            return tensor
        scales, group = self._scales(name, shape, scheme)
        check_values(self._place_of(f"{name}_scale"), scales, target)
        self._require_plain_groups(name, shape[1], group)
        return QuantizedMatrix(self._codes(name, shape, scheme.bits), scales, group)

    def tie(self, first: str, second: str) -> None:
        """If only one of the two is stored, it stands for both."""
        for stored, other in ((first, second), (second, first)):
            if stored in self._entries and other not in self.names:
                self._entries[other] = self._entries[stored]
                self.names.add(other)

    def differ(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        """Whether both tensors are stored, with other values."""
        if first not in self.names or second not in self.names:
            return False
        one, other = (self._read(name, None, shape).flatten() for name in (first, second))
        if one.dtype == other.dtype and one.nbytes % 8 == 0:  # whole words compare several times faster
            one, other = one.view(torch.int64), other.view(torch.int64)
        return not torch.equal(one, other)

    def largest_key_bias(self) -> float:
        biases = (self._files.read(name) for name in self._entries if _KEY_BIAS.search(name))
        return max((float(bias.float().abs().max()) for bias in biases if bias.numel()), default=0.0)

    def _require_plain_groups(self, name: str, depth: int, group: int) -> None:
        """These two tensors would change what the codes mean."""
        zeros, order = f"{name}_zero_point", f"{name}_g_idx"
        if zeros in self._entries and self._files.read(zeros).float().any():
            raise CheckpointError(
                f"{self._place_of(zeros)} is not zero, but config.json says that the weights are symmetric"
            )
        if order in self._entries:
            groups = self._read(order, None, (depth,))
            # The library writes -1 for no order.
            if not groups.eq(-1).all() and not groups.eq(torch.arange(depth) // group).all():
                raise CheckpointError(
                    f"{self._place_of(order)} reorders the inputs (activation order), which is not supported"
                )

    def _codes(self, name: str, shape: tuple[int, ...], bits: int) -> Tensor:
        if f"{name}_packed" not in self._entries:
            codes = self._read(name, [torch.int8, *_DTYPES.values()], shape)
            if codes.is_floating_point():
                raise CheckpointError(
                    f"{self._place_of(name)} has scales but is still {codes.dtype}; save the model compressed"
                )
            if bits == 4 and not -8 <= codes.min() <= codes.max() < 8:
                raise CheckpointError(f"{self._place_of(name)} has codes that do not fit 4 bits")
            return codes
        if name in self._entries:
            raise CheckpointError(f"{self._place_of(name)} is stored twice: also as {name}_packed")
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

    def _read(self, name: str, dtypes: Collection[torch.dtype] | None, *shapes: tuple[int, ...]) -> Tensor:
        if name not in self._entries:
            raise CheckpointError(f"the weights of {self._model!r} lack the tensor {name}")
        tensor = self._files.read(name)
        if tensor.shape not in shapes:
            raise CheckpointError(
                f"{self._place_of(name)} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shapes[0])}"
            )
        if dtypes and tensor.dtype not in dtypes:
            raise CheckpointError(
                f"{self._place_of(name)} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}"
            )
        return tensor

    def _place_of(self, name: str) -> str:
        return f"{name} in {self._entries[name].path}"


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


Source = SafetensorsWeights | RandomWeights
