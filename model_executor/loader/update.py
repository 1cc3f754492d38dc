"""Writes new weights into a model's own buffers, where compiled code and captured graphs find them."""

import dataclasses
import logging
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compilation.errors import suggest
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import RunnerConfig
from model_executor.formats.base import Format, FormatOf
from model_executor.formats.integers import Scheme
from model_executor.layers.context import BuildContext, Target, weighted_layers
from model_executor.loader.build import load_weights
from model_executor.loader.compressed import checkpoint_schemes
from model_executor.loader.precision import follows_checkpoint
from model_executor.loader.weights import RandomWeights, SafetensorsWeights
from model_executor.models.base import CausalLM
from model_executor.models.registry import read_spec

logger = logging.getLogger(__name__)

Source = SafetensorsWeights | RandomWeights
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class WeightsError(ValueError):
    """New weights are refused. None of them has been written."""


@dataclasses.dataclass(frozen=True)
class _Offered:
    """Answers for our names whether a checkpoint's `names` have them."""

    model: CausalLM
    names: Collection[str]

    def __contains__(self, name: object) -> bool:
        return self.model.checkpoint_name(str(name), self.names) in self.names


class WeightUpdater:
    """Checking and writing are apart, so that a refusal leaves the old weights whole."""

    def __init__(self, model: CausalLM, context: BuildContext, config: RunnerConfig) -> None:
        self._model, self._context, self._config = model, context, config
        quantized = context.format_of is not None
        narrow = context.weight_dtype != torch.float32 and follows_checkpoint(config) and not quantized
        self._must_not_round = narrow and config.model.dtype == "float32"
        self._warns_of_rounding = narrow and not self._must_not_round
        # The checkpoint whose weights the model has, until an update changes them. None is the first one.
        self._origin: str | None = None
        self._random = config.load.load_format == "dummy"
        self._updated = False
        # Once the weights were dropped, the names that have been written since. None while they are whole.
        self._refilled: set[str] | None = None

    def check(self, tensors: Mapping[str, Any]) -> None:
        tensors = self._with_tied_head_renamed(tensors)
        targets = dict(self._targets(tensors))
        for name, tensor in tensors.items():
            if name in targets:
                _check_tensor(name, tensor, targets[name].shape)
                self._check_precision(name, tensor)
            elif self._model.needs(name):
                raise WeightsError(f"the model has no weight {name!r:.200}{suggest(name, targets)}")

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        tensors = self._with_tied_head_renamed(tensors)
        if self._lacking(tensors):
            self.restore()
        for name, target in self._targets(tensors):
            if name in tensors:
                self._updated = True
                target.store(tensors[name])
        if self._refilled is not None:
            self._refilled = {*self._refilled, *tensors} if self._lacking(tensors) else None

    def open(self, path: str | None) -> Source:
        """Checks a checkpoint of the same architecture. None is the one that the engine was started on."""
        options = self._config.model
        name, revision = (options.model, options.revision) if path is None else (path, None)
        checkpoint = Checkpoint(name, revision, self._config.load.download_dir, options.hf_token)
        theirs, ours = vars(read_spec(checkpoint, options.hf_overrides)), vars(self._model.spec)
        for field, value in ours.items():
            if field != "checkpoint_dtype" and theirs[field] != value:
                raise CheckpointError(
                    f"{name!r} is another kind of model than this engine's: they differ in {field}. "
                    "Start a new engine on it"
                )
        source = SafetensorsWeights(checkpoint, options.hf_overrides)
        scheme_of = checkpoint_schemes(checkpoint, options.hf_overrides)
        for stored, target in self._targets(source.names):
            weight, layer = source.get(stored, target.shape), target.name.removesuffix(".weight")
            if isinstance(weight, Tensor):
                self._check_precision(stored, weight)
            elif _storage(scheme_of, layer) != _storage(self._context.format_of, layer):
                raise CheckpointError(
                    f"{name!r} quantizes {stored} unlike this engine. Start a new engine on it"
                )
        return source

    def load(self, source: Source, path: str | None) -> None:
        load_weights(self._model, source, threading.Event())
        self._origin, self._random = path, isinstance(source, RandomWeights)
        self._updated, self._refilled = False, None

    def drop(self) -> None:
        """Notes that the buffers have lost their contents."""
        self._refilled = set()

    def restore(self) -> None:
        """Reads dropped weights again, if a checkpoint still has them."""
        if self._refilled is None or self._updated:
            return
        if self._random:
            dtype = getattr(torch, self._model.spec.checkpoint_dtype or "float32")
            self.load(RandomWeights(dtype, self._context.device, self._config.model.seed), None)
            return
        try:
            self.load(self.open(self._origin), self._origin)
        except ValueError as error:  # A trainer may have deleted it, and be about to send new weights.
            logger.warning("The dropped weights cannot be read again, so they must be given anew: %s", error)
            self._updated = True

    def missing(self) -> list[str]:
        """The weights that were dropped, and that only the caller can give back."""
        return self._lacking(()) if self._updated else []

    def _lacking(self, offered: Collection[str]) -> list[str]:
        if self._refilled is None:
            return []
        names = {*self._refilled, *offered}
        return [name for name, _ in self._targets(names) if name not in names]

    def _targets(self, names: Collection[str]) -> Iterator[tuple[str, Target]]:
        """Every tensor of the model, spelled as in `names` where that has it."""
        for path, layer in weighted_layers(self._model):
            for target in layer.targets(path, _Offered(self._model, names)):
                yield self._model.checkpoint_name(target.name, names), target

    def _with_tied_head_renamed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """Tied weights have two names, and either will do."""
        model = self._model
        head = model.checkpoint_name("lm_head.weight", tensors)
        if not model.spec.tie_embeddings or head not in tensors:
            return tensors
        target = next(model.lm_head.targets("lm_head", ()))
        embedding, renamed = model.checkpoint_name(target.name, tensors), dict(tensors)
        given = renamed.pop(head)
        _check_tensor(head, given, target.shape)
        other = renamed.setdefault(embedding, given)
        _check_tensor(embedding, other, target.shape)
        if given.data_ptr() != other.data_ptr() and not torch.equal(given.to(other), other):
            raise WeightsError(f"{head} and {embedding} differ, but this model ties them")
        return renamed

    def _check_precision(self, name: str, tensor: Tensor) -> None:
        """Matrices were kept in 16 bits only because that lost nothing of the first checkpoint."""
        kept = self._context.weight_dtype
        if tensor.ndim < 2 or tensor.dtype == kept:
            return
        if self._warns_of_rounding:
            self._warns_of_rounding = False
            logger.warning(
                "New %s weights are rounded to %s, the type of the checkpoint that the engine started on. "
                'Start it with weight_dtype="float32" to keep them exact.',
                tensor.dtype,
                kept,
            )
        if self._must_not_round and not tensor.to(kept).eq(tensor).all():
            raise WeightsError(
                f"{name} would be rounded to {kept}, the type of the checkpoint that the engine started on, "
                'and dtype="float32" promises no rounding. Start the engine with weight_dtype="float32", '
                f"or round it yourself with .to({kept})"
            )


def _storage(format_of: FormatOf | None, layer: str) -> Format | None:
    found = format_of(layer) if format_of else None
    return dataclasses.replace(found, int8_activations=False) if isinstance(found, Scheme) else found


def _check_tensor(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise WeightsError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        raise WeightsError(f"{name} must be a whole dense tensor with data; gather a sharded one first")
    if tensor.dtype not in _FLOATS:
        raise WeightsError(f"{name} is {tensor.dtype}; give floats of 16 bits or more")
    if tensor.shape != shape:
        raise WeightsError(f"{name} has the shape {list(tensor.shape)}, but the model's is {list(shape)}")
    # The sum is several times faster, but may overflow by itself.
    if not tensor.sum().isfinite() and not tensor.isfinite().all():
        raise WeightsError(f"{name} holds NaN or infinity")
