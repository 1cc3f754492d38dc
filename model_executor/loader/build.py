"""From a config to a model with its weights."""

import contextlib
import functools
import importlib
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from compilation.cache.store import CompileCache
from compilation.errors import CompilerNotFoundError, ConfigError
from compilation.ops import OpSet
from kv.layout import CacheLayout
from model_executor.attention.backends import get_attention_backend
from model_executor.checkpoint import Checkpoint
from model_executor.config import RunnerConfig
from model_executor.formats.rounding import QuantizedMatrix
from model_executor.kernels import cpu
from model_executor.layers.context import BuildContext, weighted_layers
from model_executor.loader.compressed import checkpoint_schemes
from model_executor.loader.memory import HugePageAllocator
from model_executor.loader.schemes import choose_schemes
from model_executor.loader.weights import RandomWeights, SafetensorsWeights
from model_executor.models.base import CausalLM
from model_executor.models.registry import model_class, read_spec
from model_executor.models.spec import ModelSpec
from model_executor.platforms import detect_platform

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    activations: torch.dtype
    cache: torch.dtype


def choose_precision(config: RunnerConfig, stored: torch.dtype) -> Precision:
    """`stored` is the type of the checkpoint's matrices."""
    wide = config.model.weight_dtype == "float32"
    if wide and follows_checkpoint(config):
        stored = torch.float32
    precision, cache = _precision_of_dtype(config, stored), config.cache.kv_cache_dtype
    if wide and precision.weights != torch.float32:
        raise ConfigError(
            f'weight_dtype="float32" does not go with a model that runs in {precision.weights}; '
            'set dtype="float32" too'
        )
    return precision if cache == "auto" else replace(precision, cache=getattr(torch, cache))


def follows_checkpoint(config: RunnerConfig) -> bool:
    """Whether weights keep the checkpoint's type, though sums are in fp32."""
    return _widens(config) and config.model.dtype in ("auto", "float32")


def _widens(config: RunnerConfig) -> bool:
    return config.device.device == "cpu" and config.kernel.kernel_backend != "triton"


def _precision_of_dtype(config: RunnerConfig, stored: torch.dtype) -> Precision:
    asked = None if config.model.dtype == "auto" else getattr(torch, config.model.dtype)
    if _widens(config):
        # Widening in registers is exact, so 16-bit weights give the fp32 result at half the bytes.
        weights = stored if asked in (None, torch.float32) else asked
        return Precision(weights, torch.float32, cache=asked or torch.float16)
    automatic = detect_platform(config.device.device).auto_dtype(str(stored).removeprefix("torch."))
    dtype = asked or getattr(torch, automatic)
    return Precision(dtype, dtype, dtype)


def choose_ops(config: RunnerConfig) -> OpSet:
    backend = config.kernel.kernel_backend or "reference"
    attention = get_attention_backend(config.attention.attention_backend or "reference")
    if attention.module:
        importlib.import_module(attention.module)
    if config.device.device == "cuda" and "triton" in (backend, attention.name):
        _require_c_compiler()
    if backend == "triton":
        importlib.import_module("model_executor.kernels.triton")
    return OpSet(
        backend,
        attention.name,
        config.compilation.enabled_custom_ops(),
        panel_width=cpu.panel_width() if backend == "cpu" else None,
    )


def _require_c_compiler() -> None:
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise CompilerNotFoundError(
            "Triton builds its launchers with a C compiler, and none was found. Install one (on Debian: "
            "apt install g++) or name it in CC; -O0 (optimization_level=0) runs without."
        )


def cache_layout(config: RunnerConfig, spec: ModelSpec, dtype: torch.dtype) -> CacheLayout:
    attention = get_attention_backend(config.attention.attention_backend or "reference")
    kernels = config.kernel.kernel_backend
    # The references take any layout; the other kernels write just one.
    heads_first = attention.heads_first if kernels == "reference" else kernels == "cpu"
    if attention.module and attention.heads_first != heads_first:
        raise ValueError(
            f"attention_backend {attention.name} cannot read the cache layout that kernel_backend {kernels} "
            "writes; set kernel_backend to reference."
        )
    assert config.cache.block_size is not None
    name = str(dtype).removeprefix("torch.")
    return CacheLayout(
        len(spec.layers),
        config.shard.kv_heads(spec.num_kv_heads),
        spec.head_dim,
        config.cache.block_size,
        name,
        heads_first,
    )


@dataclass(frozen=True)
class LoadingModel:
    """A model that can be compiled already, while its weights are read and its kernels built."""

    model: CausalLM
    context: BuildContext
    layout: CacheLayout
    weights: Future[None]
    kernels: Future[None] | None

    def wait(self, weights: bool = True) -> None:
        if weights:
            self.weights.result()
        if self.kernels is not None:
            self.kernels.result()


@contextlib.contextmanager
def loading_model(
    config: RunnerConfig,
    device: torch.device,
    cache: CompileCache,
    prepare: Callable[[CausalLM, BuildContext], object] | None = None,
) -> Iterator[LoadingModel]:
    """`prepare` may add to the model, before the weights begin to load."""
    options = config.model
    assert options.max_model_len is not None
    checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
    spec = read_spec(checkpoint, options.hf_overrides)
    scheme_of = choose_schemes(config, checkpoint_schemes(checkpoint, options.hf_overrides))
    source: SafetensorsWeights | RandomWeights
    if config.load.load_format == "dummy":
        source = RandomWeights(getattr(torch, spec.checkpoint_dtype or "float32"), device, options.seed)
    else:
        source = SafetensorsWeights(checkpoint, options.hf_overrides)
    ops, precision = choose_ops(config), choose_precision(config, source.dtype)
    layout = cache_layout(config, spec, precision.cache)
    allocate = HugePageAllocator() if device.type == "cpu" else functools.partial(_empty_on, device)
    context = BuildContext(
        ops,
        device,
        precision.activations,
        precision.weights,
        options.max_model_len,
        allocate,
        shard=config.shard,
    )
    if scheme_of is not None:
        context = replace(context, scheme_of=scheme_of)
    model = build_model(model_class(spec.architecture), spec, context)
    if prepare is not None:
        prepare(model, context)
    abandoned = threading.Event()
    with ThreadPoolExecutor() as background:
        kernels = None
        if "cpu" in (ops.backend, ops.attention_backend):
            kernels = background.submit(_load_cpu_kernels, cache, scheme_of is not None)
        weights = background.submit(load_weights, model, source, abandoned)
        try:
            yield LoadingModel(model, context, layout, weights, kernels)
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
    quiet = not logger.isEnabledFor(logging.INFO)
    for name, layer in tqdm(
        weighted_layers(model), desc="Loading weights", unit="layer", delay=2, disable=quiet
    ):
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
