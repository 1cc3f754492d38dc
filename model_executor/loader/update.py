"""Writes new weights into a model's own buffers, where compiled code and captured graphs find them."""

import dataclasses
import logging
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from compilation.errors import suggest
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import RunnerConfig
from model_executor.formats.base import Format, FormatOf
from model_executor.formats.integers import Scheme
from model_executor.layers.context import BuildContext, Target
from model_executor.layers.embedding import Embedding
from model_executor.loader.build import contradicts_tie, load_weights, stored_targets
from model_executor.loader.memory import HugePageAllocator
from model_executor.loader.precision import follows_checkpoint
from model_executor.loader.stored import StoredWeights
from model_executor.loader.targets import check_values, targets_of, tie_of
from model_executor.loader.weights import RandomWeights, Source, open_weights, stored_layers
from model_executor.models.base import CausalLM
from model_executor.models.selection import spec_for

logger = logging.getLogger(__name__)


class WeightsError(ValueError):
    """New weights are refused. None of them has been written."""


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
        # Once the weights were dropped, those written since, each with the name that it came under.
        # None while they are whole.
        self._refilled: dict[str, str] | None = None

    def check(self, tensors: Mapping[str, Any]) -> None:
        """Every stage of a pipeline checks all of them, so that none goes on where another refuses."""
        targets = targets_of(self._model.whole, tensors)
        for name, tensor in tensors.items():
            if name in targets:
                _check_tensor(name, tensor, targets[name])
                self._check_precision(name, tensor, targets[name])
            elif self._model.needs(name):
                raise WeightsError(f"the model has no weight {name!r:.200}{suggest(name, targets)}")
        if (tie := tie_of(self._model.whole, tensors)) and tie.embedding in tensors and tie.head in tensors:
            table, head = tensors[tie.embedding], tensors[tie.head]
            _check_tensor(tie.head, head, tie.target)
            if table.data_ptr() != head.data_ptr() and not torch.equal(head.to(table), table):
                raise WeightsError(f"{tie.head} and {tie.embedding} differ, but this model ties them")

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        targets = {name: each for name, each in targets_of(self._model, tensors).items() if name in tensors}
        given = {target.name: name for name, target in targets.items()}
        if self._lacking(given):
            self.restore()
        self._unshare()
        for name, target in targets.items():
            self._updated = True
            target.store(tensors[name])
        if self._refilled is not None:
            self._refilled = self._refilled | given if self._lacking(given) else None

    def open(self, path: str | None) -> Source:
        """Checks a checkpoint of the same architecture. None is the one that the engine was started on."""
        options = self._config.model
        name, revision = (options.model, options.revision) if path is None else (path, None)
        checkpoint = Checkpoint(name, revision, self._config.load.download_dir, options.hf_token)
        spec, ours = spec_for(checkpoint, self._config), self._model.spec
        # Separate tables take whatever is stored for each, even if config.json ties them.
        free = ("checkpoint_dtype", "recipe", *(() if ours.tie_embeddings else ("tie_embeddings",)))
        for field, value in vars(ours).items():
            if field not in free and getattr(spec, field) != value:
                raise CheckpointError(
                    f"{name!r} is another kind of model than this engine's: they differ in {field}. "
                    "Start a new engine on it"
                )
        # load_format speaks of the first checkpoint only.
        config = dataclasses.replace(
            self._config, load=dataclasses.replace(self._config.load, load_format="auto")
        )
        source = open_weights(checkpoint, stored_layers(checkpoint, config, spec))
        if contradicts_tie(self._model, source):
            raise CheckpointError(
                f"{name!r} stores an lm_head that differs from its embedding, but this engine ties them. "
                "Start a new engine on it"
            )
        if spec.tie_embeddings and not ours.tie_embeddings:
            self._fill_both_tables(source)
        tie = tie_of(self._model.whole, source.names)
        for stored, target in stored_targets(self._model.whole, source).items():
            weight, layer = source.get(stored, target), target.name.removesuffix(".weight")
            layer = "lm_head" if tie and target.name == tie.target.name else layer
            if isinstance(weight, Tensor):
                self._check_precision(stored, weight, target)
            elif _storage(source.format_of, layer) != _storage(self._context.format_of, layer):
                raise CheckpointError(
                    f"{name!r} quantizes {stored} unlike this engine. Start a new engine on it"
                )
        return source

    def load(self, source: Source, path: str | None) -> None:
        self._unshare()
        load_weights(self._model, source, threading.Event())
        self._origin, self._random = path, isinstance(source, RandomWeights)
        self._updated, self._refilled = False, None

    def drop(self) -> None:
        """Notes that the buffers have lost their contents."""
        self._refilled = {}

    def restore(self) -> None:
        """Reads dropped weights again, if a checkpoint still has them."""
        if self._refilled is None or self._updated:
            return
        if self._random:
            dtype = getattr(torch, self._model.spec.checkpoint_dtype or "float32")
            self.load(RandomWeights(dtype, self._context.device), None)
            return
        try:
            self.load(self.open(self._origin), self._origin)
        except ValueError as error:  # A trainer may have deleted it, and be about to send new weights.
            logger.warning("The dropped weights cannot be read again, so they must be given anew: %s", error)
            self._updated = True

    def missing(self) -> list[str]:
        """The weights that were dropped, and that only the caller can give back."""
        return self._lacking({}) if self._updated else []

    def _unshare(self) -> None:
        if isinstance(allocator := self._context.allocate, HugePageAllocator):
            allocator.image.unmap()

    def _lacking(self, offered: dict[str, str]) -> list[str]:
        if self._refilled is None:
            return []
        given = self._refilled | offered
        targets = targets_of(self._model, set(given.values()))
        return [name for name, target in targets.items() if target.name not in given]

    def _fill_both_tables(self, source: StoredWeights) -> None:
        model = self._model.whole
        for path, layer in model.named_modules():
            if (
                isinstance(layer, Embedding)
                and model.lm_head
                and layer.whole_shape == model.lm_head.whole_shape
            ):
                source.tie(*(model.checkpoint_name(f"{x}.weight", source.names) for x in (path, "lm_head")))
                return

    def _check_precision(self, name: str, tensor: Tensor, target: Target) -> None:
        """Matrices were kept in 16 bits only because that lost nothing of the first checkpoint."""
        kept = self._context.weight_dtype
        if tensor.ndim < 2 or tensor.dtype == kept or target.dtype not in (None, kept):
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
    return dataclasses.replace(found, rounds_inputs=False) if isinstance(found, Scheme) else found


def _check_tensor(name: str, tensor: Any, target: Target) -> None:
    if not isinstance(tensor, Tensor):
        raise WeightsError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        raise WeightsError(f"{name} must be a whole dense tensor with data; gather a sharded one first")
    if tensor.shape != target.shape:
        raise WeightsError(
            f"{name} has the shape {list(tensor.shape)}, but the model's is {list(target.shape)}"
        )
    check_values(name, tensor, target)
