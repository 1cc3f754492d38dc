"""From a config to a model with its weights."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.progress import progress
from model_executor.checkpoint import Checkpoint
from model_executor.config import RunnerConfig
from model_executor.formats.rounding import QuantizedMatrix
from model_executor.kernels import cpu
from model_executor.layers.context import BuildContext, weighted_layers
from model_executor.loader.compressed import checkpoint_schemes
from model_executor.loader.memory import HugePageAllocator
from model_executor.loader.precision import choose_kv_format, choose_ops, choose_precision
from model_executor.loader.schemes import choose_formats
from model_executor.loader.weights import RandomWeights, SafetensorsWeights
from model_executor.models.base import CausalLM
from model_executor.models.registry import model_class, read_spec
from model_executor.models.spec import ModelSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadingModel:
    """A model that can be compiled already, while its weights are read and its kernels built."""

    model: CausalLM
    context: BuildContext
    weights: Future[None]
    kernels: Future[None] | None

    def wait(self, weights: bool = True) -> None:
        if weights:
            self.weights.result()
        if self.kernels is not None:
            self.kernels.result()


@contextlib.contextmanager
def loading_model(config: RunnerConfig, device: torch.device, cache: CompileCache) -> Iterator[LoadingModel]:
    options = config.model
    assert options.max_model_len is not None
    checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
    spec = read_spec(checkpoint, options.hf_overrides)
    format_of = choose_formats(config, checkpoint_schemes(checkpoint, options.hf_overrides))
    source: SafetensorsWeights | RandomWeights
    if config.load.load_format == "dummy":
        source = RandomWeights(getattr(torch, spec.checkpoint_dtype or "float32"), device, options.seed)
    else:
        source = SafetensorsWeights(checkpoint, options.hf_overrides)
    ops, precision = choose_ops(config), choose_precision(config, source.dtype)
    context = BuildContext(
        ops=ops,
        device=device,
        activation_dtype=precision.activations,
        weight_dtype=precision.weights,
        allocate=HugePageAllocator() if device.type == "cpu" else functools.partial(_empty_on, device),
        max_model_len=options.max_model_len,
        kv_format=choose_kv_format(config, precision.cache),
        format_of=format_of,
        shard=config.shard,
    )
    model = build_model(model_class(spec.architecture), spec, context)
    abandoned = threading.Event()
    with ThreadPoolExecutor() as background:
        kernels = None
        if "cpu" in (ops.backend, ops.attention_backend):
            kernels = background.submit(_load_cpu_kernels, cache, format_of is not None)
        weights = background.submit(load_weights, model, source, abandoned)
        try:
            yield LoadingModel(model, context, weights, kernels)
        finally:
            abandoned.set()


def _load_cpu_kernels(cache: CompileCache, quantized: bool) -> None:
    cpu.load(cache)
    if quantized:
        cpu.load_quantized(cache)


def build_model(architecture: type[CausalLM], spec: ModelSpec, context: BuildContext) -> CausalLM:
    """With room for its weights, which hold nothing yet."""
    model = architecture(spec, context)
    for name, layer in weighted_layers(model):
        layer.allocate(name, context)
    return model


def _empty_on(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def load_weights(
    model: CausalLM, source: SafetensorsWeights | RandomWeights, abandoned: threading.Event
) -> None:
    renamed = _Renamed(model, source)
    for name, layer in progress(weighted_layers(model), "Loading weights", "layer", delay=2):
        if abandoned.is_set():
            return
        for target in layer.targets(name, renamed):
            target.store(renamed.get(target.name, target.shape))
    if unused := sorted(name for name in source.names if name not in renamed.used and model.needs(name)):
        logger.warning(
            "The checkpoint holds %d tensors that config.json gives no use, such as %s.",
            len(unused),
            unused[0],
        )


class _Renamed:
    def __init__(self, model: CausalLM, source: SafetensorsWeights | RandomWeights) -> None:
        self._model, self._source = model, source
        self.used: set[str] = set()

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor | QuantizedMatrix:
        name = self._model.checkpoint_name(name, self._source.names)
        self.used.add(name)
        return self._source.get(name, shape)

    def __contains__(self, name: object) -> bool:
        return self._model.checkpoint_name(str(name), self._source.names) in self._source.names
