"""From a config to a model with its weights."""

import contextlib
import functools
import logging
import threading
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.progress import progress
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import RunnerConfig
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.formats.integers import IntegerMatrix
from model_executor.kernels import cpu
from model_executor.layers.attention import EncoderAttention
from model_executor.layers.context import BuildContext, Target, weighted_layers
from model_executor.layers.recurrent import CausalConv, Scan
from model_executor.loader.memory import HugePageAllocator
from model_executor.loader.outliers import key_outliers, largest_key_bias, widen_keys
from model_executor.loader.plain import find_plain_tensors, place_plain_tensors
from model_executor.loader.precision import (
    bfloat_bits,
    choose_kv_format,
    choose_ops,
    choose_precision,
    multiplies_in_bfloat,
)
from model_executor.loader.schemes import choose_formats
from model_executor.loader.stored import StoredLayers, StoredWeights
from model_executor.loader.targets import targets_of, tie_of
from model_executor.loader.weights import RandomWeights, Source, open_weights, stored_layers
from model_executor.models.base import CausalLM
from model_executor.models.registry import model_class
from model_executor.models.selection import spec_for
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
    checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
    spec = spec_for(checkpoint, config)
    layers = stored_layers(checkpoint, config, spec)
    source: Source
    if config.load.load_format == "dummy":
        source = RandomWeights(getattr(torch, spec.checkpoint_dtype or "float32"), device)
        context = build_context(config, device, source.dtype, layers)
    else:
        source = open_weights(checkpoint, layers)
        context = build_context(config, device, source.dtype, layers, source)
    if context.ops.panel_width and context.weight_dtype == torch.bfloat16:
        cpu.load_bfloat_packing(cache)
    model = _build_for(source, spec, context)
    abandoned = threading.Event()
    with ThreadPoolExecutor() as background:
        kernels = None
        if "cpu" in (context.ops.backend, context.ops.attention_backend):
            kernels = background.submit(_load_cpu_kernels, cache, model)
        weights = background.submit(load_weights, model, source, abandoned)
        try:
            yield LoadingModel(model, context, weights, kernels)
        finally:
            abandoned.set()


def build_context(
    config: RunnerConfig,
    device: torch.device,
    stored: torch.dtype,
    layers: StoredLayers | None,
    weights: StoredWeights | None = None,
) -> BuildContext:
    assert config.model.max_model_len is not None
    method = layers.method if layers else None
    format_of = choose_formats(config, method, (weights or layers).format_of if layers else None)
    ops, precision = choose_ops(config), choose_precision(config, stored)
    outliers = key_outliers(weights) if weights and precision.cache.itemsize == 1 else ()
    if any(outliers):
        logger.info(
            "Keys have outliers in %d of %d layers, which cache them in 16 bits.",
            sum(outliers),
            len(outliers),
        )
    return BuildContext(
        ops=ops,
        device=device,
        activation_dtype=precision.activations,
        weight_dtype=precision.weights,
        bfloat_bits=bfloat_bits(config),
        multiplies_in_bfloat=multiplies_in_bfloat(config),
        allocate=HugePageAllocator() if device.type == "cpu" else functools.partial(_empty_on, device),
        max_model_len=config.model.max_model_len,
        kv_format=choose_kv_format(config, precision.cache, largest_key_bias(weights) if weights else 0),
        key_outliers=outliers,
        format_of=format_of,
        has_table_formats=method == "gguf",
        shard=config.shard,
    )


def _load_cpu_kernels(cache: CompileCache, model: CausalLM) -> None:
    cpu.load(cache)
    if any(isinstance(each, CausalConv | Scan) for each in model.modules()):
        cpu.load_recurrent(cache)
    if any(isinstance(each, EncoderAttention) for each in model.modules()):
        cpu.load_encoder(cache)
    for bits, group in {
        (each.bits, each.group) for each in model.modules() if isinstance(each, BFloatMatrix)
    }:
        cpu.load_bfloat(cache, bits, group)
    for bits in {each.bits for each in model.modules() if isinstance(each, IntegerMatrix)}:
        cpu.load_quantized(cache, bits)


def _build_for(source: Source, spec: ModelSpec, context: BuildContext) -> CausalLM:
    model = build_model(model_class(spec), spec, context)
    if contradicts_tie(model, source):
        logger.warning(
            "config.json ties lm_head to the embedding, but the checkpoint stores other values for it. "
            "As in Transformers, both are used."
        )
        del model  # a GPU may have no room for two
        return _build_for(source, replace(spec, tie_embeddings=False), context)
    model.plain_tensors = find_plain_tensors(model)
    return model


def contradicts_tie(model: CausalLM, source: Source) -> bool:
    if isinstance(source, RandomWeights) or (tie := tie_of(model, source.names)) is None:
        return False
    return source.differ(tie.embedding, tie.head, tie.target.shape)


def build_model(architecture: type[CausalLM], spec: ModelSpec, context: BuildContext) -> CausalLM:
    """With room for its weights, which hold nothing yet."""
    model = architecture(spec, context)
    for name, layer in weighted_layers(model):
        layer.allocate(name, context)
    place_plain_tensors(model, context)
    widen_keys(model, context)
    return model.eval()


def _empty_on(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def load_weights(model: CausalLM, source: Source, abandoned: threading.Event) -> None:
    targets = stored_targets(model, source)
    for name in progress(list(targets), "Loading weights", "tensor", delay=2):
        if abandoned.is_set():
            return
        targets[name].store(source.get(name, targets[name]))
    if unused := _unused(model, source, targets):
        logger.warning(
            "The checkpoint holds %d tensors that config.json gives no use, such as %s.",
            len(unused),
            min(unused),
        )


def stored_targets(model: CausalLM, source: Source) -> dict[str, Target]:
    """Refuses a layer that is stored in two forms, such as experts both stacked and apart."""
    targets = targets_of(model, source.names)
    if unused := _unused(model, source, targets):
        usual = (model.checkpoint_name(each.name, unused) for each in targets_of(model, ()).values())
        if twice := unused.intersection(usual):
            raise CheckpointError(f"{min(twice)} is stored twice: its layer is there in another form too")
    return targets


def _unused(model: CausalLM, source: Source, targets: Container[str]) -> set[str]:
    return {name for name in source.names if name not in targets and model.needs(name)}
