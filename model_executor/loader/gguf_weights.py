"""A model's weights from GGUF files."""

import collections
import logging
from collections.abc import Mapping
from dataclasses import replace

import gguf
import numpy as np
import torch
from torch import Tensor

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.checkpoint.gguf_config import model_config
from model_executor.checkpoint.gguf_tensors import FLOAT_KINDS, View, views
from model_executor.formats.base import Format
from model_executor.formats.codes import Quantized, QuantizedMatrix, Stack, Transposed
from model_executor.formats.widened import Floats
from model_executor.layers.context import Target
from model_executor.loader.gguf_blocks import BLOCK_TYPES, decode
from model_executor.loader.stored import FLOAT_DTYPES, ListedLayers, StoredWeights
from model_executor.loader.targets import check_scales, check_values

logger = logging.getLogger(__name__)


def gguf_layers(checkpoint: Checkpoint, prefixes: tuple[str, ...], is_exact: bool) -> ListedLayers:
    """Types that we have no kernel for become float16, or float32 if `is_exact`."""
    model = checkpoint.gguf()
    matrices = {name: view for name, view in views(model, model_config(model)).items() if len(view.shape) > 1}
    kinds = {view.kind for view in matrices.values()}
    usual = FLOAT_DTYPES[next((kind for kind in ("BF16", "F16") if kind in kinds), "F32")]
    widened, wide = _widened(matrices), torch.float32 if is_exact else torch.float16
    formats: dict[str, Format] = {}
    for name, view in matrices.items():
        if view.kind in BLOCK_TYPES and name not in widened:
            scheme = replace(BLOCK_TYPES[view.kind].scheme, order=int(view.inputs is not None))
            formats[name.removesuffix(".weight")] = scheme
        elif (dtype := wide if name in widened else FLOAT_DTYPES[view.kind]) != usual:
            formats[name.removesuffix(".weight")] = Floats(dtype)
    head = "output.weight" if "output.weight" in model.tensors else "token_embd.weight"
    head = next(name for name, view in matrices.items() if head in view.sources)
    return ListedLayers("gguf", prefixes, head.removesuffix(".weight"), formats=formats, dtype=usual)


def _widened(matrices: Mapping[str, View]) -> set[str]:
    """A layer's experts are one op, which takes one type for the gates and ups, and floats or codes."""
    widened = {name for name, view in matrices.items() if view.kind not in (*BLOCK_TYPES, *FLOAT_KINDS)}
    by_layer: dict[str, dict[str, View]] = collections.defaultdict(dict)
    for name, view in matrices.items():
        if view.expert is not None:
            by_layer[name.partition(".experts.")[0]][name] = view
    for experts in by_layer.values():
        kinds = {view.kind for view in experts.values()}
        first_kinds = {view.kind for view in experts.values() if "down" not in view.sources[0]}
        if len(first_kinds) > 1 or (len(kinds) > 1 and not kinds <= BLOCK_TYPES.keys()):
            widened |= experts.keys()
    return widened


class GGUFWeights(StoredWeights):
    def __init__(self, checkpoint: Checkpoint, layers: ListedLayers) -> None:
        self._model = checkpoint.gguf(download=True)
        self._views = views(self._model, model_config(self._model))
        assert layers.dtype is not None
        super().__init__(
            checkpoint, layers, {name: view.header for name, view in self._views.items()}, layers.dtype
        )
        self._widened = _widened(self._views)
        if counts := collections.Counter(self._views[name].kind for name in self._widened):
            logger.warning(
                "No kernel takes %s as they are, so they are widened to floats, which take several times the "
                "memory and the time. These types are kept: %s.",
                " and ".join(f"{count} matrices of {kind}" for kind, count in sorted(counts.items())),
                ", ".join(BLOCK_TYPES),
            )

    def _get(self, name: str, target: Target) -> Tensor | Quantized:
        self._require(name, target.shape)
        view = self._views[name]
        place, rows = f"{view.sources[0]} in {self._model.name}", self._rows(view)
        if view.kind not in BLOCK_TYPES or name in self._widened or len(view.shape) == 1:
            tensor = _floats(rows, view, place)
            check_values(place, tensor, target)
            return tensor
        if len(view.shape) == 2:
            return _matrix(rows, view, place)
        return Stack(target.shape, lambda expert: _matrix(rows[expert], view, place))

    def _rows(self, view: View) -> np.ndarray:
        """The bytes of each feature, for a vector too."""
        parts = [self._model.read(source, view.expert) for source in view.sources]
        if (view.sources[0].endswith(".bias") or len(view.shape) == 1) and view.kind in FLOAT_KINDS:
            parts = [part.reshape(*part.shape[:-1], -1, FLOAT_DTYPES[view.kind].itemsize) for part in parts]
        rows = parts[0] if len(parts) == 1 else np.stack(parts, axis=2).reshape(*view.shape[:2], -1)
        return rows if view.order is None else rows[view.order]


def _matrix(rows: np.ndarray, view: View, place: str) -> QuantizedMatrix | Transposed:
    matrix = decode(rows, view.kind)
    check_scales(place, matrix)
    if view.inputs is not None:  # A block of codes may span two heads, so its columns stay where they are.
        matrix = replace(matrix, order=torch.from_numpy(view.inputs))
    return matrix.T if view.transposed else matrix


def _floats(rows: np.ndarray, view: View, place: str) -> Tensor:
    if view.kind in FLOAT_KINDS:
        tensor = torch.from_numpy(np.require(rows, requirements=["C", "W"])).view(FLOAT_DTYPES[view.kind])
    else:
        try:
            tensor = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[view.kind]))
        except NotImplementedError:
            raise CheckpointError(
                f"{place} has the type {view.kind}, which the gguf package cannot decode. Use a file of "
                "a usual type, such as Q4_K_M"
            ) from None
    tensor = tensor.reshape(view.shape)
    tensor = tensor.float() - view.offset if view.offset else tensor
    tensor = tensor.float().neg().log() if view.is_decay else tensor
    tensor = tensor if view.inputs is None else tensor[..., view.inputs.argsort()]
    return tensor.mT if view.transposed else tensor
