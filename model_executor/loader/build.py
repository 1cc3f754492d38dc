"""From a config to a model with its weights."""

import contextlib
import functools
import logging
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.cache.workshop import AbandonedError
from compilation.progress import progress
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.checkpoint.fingerprint import WeightFiles
from model_executor.config import RunnerConfig
from model_executor.kernels import cpu
from model_executor.layers.context import BuildContext, Target, weighted_layers
from model_executor.layers.image_rows import ImageBuffers, ImageRows
from model_executor.loader.bfloat_choice import choose_bfloat_codings
from model_executor.loader.cached import CachedWeights, cached_weights
from model_executor.loader.kernels import Loader, packing_libraries, step_libraries
from model_executor.loader.memory import HugePageAllocator
from model_executor.loader.outliers import key_outliers, largest_key_bias, widen_keys
from model_executor.loader.plain import find_plain_tensors, place_plain_tensors
from model_executor.loader.precision import (
    bfloat_bits,
    choose_kv_format,
    choose_ops,
    choose_precision,
    may_multiply_in_int16,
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
from model_executor.platforms.cores import usable_cores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadingModel:
    """A model that can be compiled already, while its weights are read and its kernels built."""

    model: CausalLM
    context: BuildContext
    weights: Future[None]
    kernels: Sequence[Future[None]]
    # Ends once the weights are in the compile cache too, and tells whether they came from there.
    caching: Future[bool]

    def wait(self, weights: bool = True) -> None:
        for library in self.kernels:
            library.result()
        if weights:
            self.caching.result()


@contextlib.contextmanager
def loading_model(config: RunnerConfig, device: torch.device, cache: CompileCache) -> Iterator[LoadingModel]:
    options = config.model
    checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
    spec = spec_for(checkpoint, config)
    layers, files = stored_layers(checkpoint, config, spec), None
    source: Source
    if config.load.load_format == "dummy":
        source = RandomWeights(getattr(torch, spec.checkpoint_dtype or "float32"), device)
        context = build_context(config, spec, device, source.dtype, layers)
    else:
        files = WeightFiles(checkpoint)  # first, so that no later change goes unnoticed
        source = open_weights(checkpoint, layers)
        context = build_context(config, spec, device, source.dtype, layers, source)
    if config.compilation.pass_config.tune_kernels and context.ops.panel_width:
        outline = build_model(model_class(spec), spec, context.without_memory())
        context = replace(context, bfloat_codings=choose_bfloat_codings(outline, config, cache))
    model = _build_for(source, spec, context)
    cached = cached_weights(config, cache, checkpoint, files, model, context) if files else None
    if "cpu" in (context.ops.backend, context.ops.attention_backend):
        cpu.load_on_demand(CompileCache(config.compilation, announce=False))
    with ThreadPoolExecutor(usable_cores() + 1) as builders, ThreadPoolExecutor(1) as reader:
        try:
            packers = [builders.submit(load, cache) for load in packing_libraries(model)]

            def build(load: Loader) -> None:
                wait(packers)  # Tracing waits for the weights, and those for their packers.
                load(cache)

            kernels = [builders.submit(build, load) for load in step_libraries(model, context)]
            weights = Future[None]()
            caching = reader.submit(_fill, model, source, cached, packers, weights, cache.abandoned)
            yield LoadingModel(model, context, weights, kernels, caching)
        except BaseException:
            builders.shutdown(wait=False, cancel_futures=True)
            cache.abandon()
            raise


def _fill(
    model: CausalLM,
    source: Source,
    cached: CachedWeights | None,
    packers: Sequence[Future[None]],
    ready: Future[None],
    abandoned: threading.Event,
) -> bool:
    """`ready` ends as soon as the model has its weights. Returns whether the cache had them."""

    def pack() -> None:
        for packer in packers:
            packer.result()
        _write_weights(targets, source, abandoned)
        ready.set_result(None)

    try:
        targets = _used_targets(model, source)
        if cached:
            cached.fill(targets, pack)
        else:
            pack()
        for packer in packers:  # An embedding reads its rows through one.
            packer.result()
    except BaseException as error:
        if not ready.done():
            ready.set_exception(error)
        raise
    if was_cached := not ready.done():
        ready.set_result(None)
    return was_cached


def build_context(
    config: RunnerConfig,
    spec: ModelSpec,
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
    # int16 would move a classifier's logits by up to 1e-3, but moves a unit vector by a tenth of that.
    embeds = spec.pooling is not None and spec.pooling.task == "embed" and not spec.pooling.encoder.is_causal
    return BuildContext(
        ops=ops,
        device=device,
        activation_dtype=precision.activations,
        weight_dtype=precision.weights,
        bfloat_bits=bfloat_bits(config),
        multiplies_in_bfloat=multiplies_in_bfloat(config),
        multiplies_in_int16=embeds and not format_of and may_multiply_in_int16(config, precision.weights),
        allocate=HugePageAllocator() if device.type == "cpu" else functools.partial(_empty_on, device),
        max_model_len=config.model.max_model_len,
        kv_format=choose_kv_format(config, precision.cache, largest_key_bias(weights) if weights else 0),
        key_outliers=outliers,
        format_of=format_of,
        has_table_formats=method == "gguf",
        shard=config.shard,
        images=_image_buffers(config, spec, precision.activations, device),
        tower_multiplies_in_int16=may_multiply_in_int16(config, precision.weights),
    )


def _image_buffers(
    config: RunnerConfig, spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> ImageBuffers | None:
    if (vision := spec.vision) is None:
        return None
    shape = (vision.num_levels, config.max_num_batched_tokens, spec.hidden_size)
    return ImageBuffers.allocate(shape, vision.looks_ahead, dtype, device)


def _build_for(source: Source, spec: ModelSpec, context: BuildContext) -> CausalLM:
    model = build_model(model_class(spec), spec, context)
    if contradicts_tie(model, source):
        logger.warning(
            "config.json ties lm_head to the embedding, but the checkpoint stores other values for it. "
            "As in Transformers, both are used."
        )
        del model  # a GPU may have no room for two
        if isinstance(context.allocate, HugePageAllocator):
            context.allocate.seal()  # or its memory would be stored, and copied, with the next one's
        return _build_for(source, replace(spec, tie_embeddings=False), context)
    model.plain_tensors = find_plain_tensors(model)
    return model


def contradicts_tie(model: CausalLM, source: Source) -> bool:
    if isinstance(source, RandomWeights) or (tie := tie_of(model.whole, source.names)) is None:
        return False
    return source.differ(tie.embedding, tie.head, tie.target.shape)


def build_model(architecture: type[CausalLM], spec: ModelSpec, context: BuildContext) -> CausalLM:
    """With room for its weights, which hold nothing yet."""
    model = architecture(spec, context)
    widen_keys(model, context)
    if context.shard.partition:
        model.keep_stage(context.shard)
        whole = build_model(architecture, spec, context.without_memory())
        whole.plain_tensors, model.uncut = find_plain_tensors(whole), (whole,)
    if spec.vision and any(isinstance(part, ImageRows) for part in model.modules()):
        from model_executor.models.vision.tower import Tower

        own = replace(context, multiplies_in_int16=context.tower_multiplies_in_int16, bfloat_codings={})
        model.image_encoder = Tower(spec.vision, spec.hidden_size, own)
    for name, layer in weighted_layers(model):
        layer.allocate(name, context)
    place_plain_tensors(model, context)
    return model.eval()


def _empty_on(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def load_weights(model: CausalLM, source: Source, abandoned: threading.Event) -> None:
    _write_weights(_used_targets(model, source), source, abandoned)


def _write_weights(targets: Mapping[str, Target], source: Source, abandoned: threading.Event) -> None:
    for name in progress(list(targets), "Loading weights", "tensor", delay=2):
        if abandoned.is_set():
            raise AbandonedError
        targets[name].store(source.get(name, targets[name]))


def _used_targets(model: CausalLM, source: Source) -> dict[str, Target]:
    targets = stored_targets(model, source)
    if unused := _unused(model, source, targets):
        logger.warning(
            "The checkpoint holds %d tensors that config.json gives no use, such as %s.",
            len(unused),
            min(unused),
        )
    return targets


def stored_targets(model: CausalLM, source: Source) -> dict[str, Target]:
    """Refuses a layer that is stored in two forms, such as experts both stacked and apart."""
    targets = targets_of(model, source.names)
    if unused := _unused(model, source, targets):
        usual = (model.checkpoint_name(each.name, unused) for each in targets_of(model, ()).values())
        if twice := unused.intersection(usual):
            raise CheckpointError(f"{min(twice)} is stored twice: its layer is there in another form too")
    return targets


def _unused(model: CausalLM, source: Source, targets: Container[str]) -> set[str]:
    known = targets if model.whole is model else targets_of(model.whole, source.names)
    return {name for name in source.names if name not in known and model.needs(name)}
