"""Fills in, stage by stage, the options that depend on the model, the device or each other."""

import logging
from dataclasses import MISSING

from compilation.config import CompilationConfig
from compilation.errors import ConfigError, suggest
from compiled_llm.config import environment
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.resolve_compilation import resolve_compilation, resolve_folders, resolve_mode
from compiled_llm.config.resolve_graphs import resolve_graphs
from compiled_llm.config.resolve_images import allow_images_if_possible, resolve_images
from compiled_llm.config.resolve_parallel import resolve_parallel
from compiled_llm.config.resolve_pooling import resolve_pooling
from compiled_llm.config.schema import merge
from compiled_llm.config.settings import Settings
from compiled_llm.plugins import Plugin
from model_executor import platforms
from model_executor.attention import backends
from model_executor.checkpoint import Checkpoint
from model_executor.config import LoadConfig, ModelConfig
from model_executor.formats.registry import require_format
from model_executor.models.registry import idle_overrides
from model_executor.models.selection import find_spec
from model_executor.models.spec import ModelSpec
from model_executor.platforms import Platform
from model_executor.transfer.connector import connector_path

logger = logging.getLogger(__name__)

# The beginnings of their architectures' names.
_OVERFLOW_IN_FLOAT16 = ("Gemma2", "Gemma3", "Glm4For")


def resolve(settings: Settings, plugins: list[Plugin], *, serving: bool) -> None:
    """Reads the model's config.json, but no weights."""
    environment.validate(fail=settings["fail_on_environ_validation"])
    _apply_plugin_options(settings, plugins)
    require_format(settings["quantization"])
    platform = platforms.detect_platform(settings["device"])
    settings.override("device", platform.name, "detected")
    resolve_folders(settings)
    spec = _resolve_model(settings)
    resolve_pooling(settings, spec.pooling)
    _resolve_scheduler(settings, platform, spec, serving)
    if settings["kv_cache_memory_bytes"] and settings["num_gpu_blocks_override"] and not spec.is_recurrent:
        logger.warning(
            "kv_cache_memory_bytes has no effect on the blocks, as num_gpu_blocks_override is set too"
        )
    _resolve_tiers(settings)
    resolve_mode(settings)
    _resolve_kernels(settings, platform)
    attention = _resolve_attention(settings, platform, spec)
    resolve_images(settings, spec.vision, attention)
    resolve_compilation(settings, plugins)
    resolve_graphs(settings, platform, attention)
    resolve_parallel(settings, platform, spec)


def _apply_plugin_options(settings: Settings, plugins: list[Plugin]) -> None:
    for plugin in plugins:
        source = f"plugin {plugin.name}"
        for options, apply in plugin.options.items():
            for name, setting in settings.read(apply(settings.build(options)), source).items():
                if name == "custom_passes":
                    settings.extend(name, setting.value, source)
                else:
                    settings.fill(name, setting.value, source)
                    settings.refine(name, merge(setting.value, settings[name]))


def _resolve_model(settings: Settings) -> ModelSpec:
    if settings["model"] is MISSING:
        raise ConfigError("no model is given; name one on the Hugging Face hub, or a local folder")
    checkpoint = Checkpoint(
        settings["model"], settings["revision"], settings["download_dir"], settings["hf_token"]
    )
    allow_images_if_possible(settings, checkpoint)
    configs = settings.build(ModelConfig), settings.build(LoadConfig), settings.build(CompilationConfig)
    spec = find_spec(checkpoint, *configs, settings["tensor_parallel_size"])
    settings.override("model_impl", "transformers" if spec.recipe else "vllm", "model")
    # Every later reader, in any process, takes this commit, even if another client moves the branch.
    if checkpoint.commit:
        settings.override("revision", checkpoint.commit, "model")
    for key, stored in idle_overrides(checkpoint, settings["hf_overrides"], spec).items():
        logger.warning(
            "hf_overrides: %r is not in config.json and changes nothing%s", key, suggest(key, stored)
        )
    settings.fill("tokenizer", settings["model"], "model")
    limit = spec.max_position_embeddings
    usual = spec.default_length or limit
    settings.fill("max_model_len", min((spec.pooling and spec.pooling.length) or usual, usual), "model")
    if settings["max_model_len"] > limit:
        raise ConfigError(
            f"max_model_len must be at most {limit}, the model's limit; got {settings['max_model_len']}. "
            "To extend a model, set its max_position_embeddings or RoPE scaling in hf_overrides."
        )
    if settings["max_model_len"] > usual:
        logger.warning(
            "This model's RoPE changes beyond %d tokens. It is fixed at max_model_len, so shorter "
            "sequences get other results than in Transformers.",
            spec.default_length,
        )
    return spec


def _resolve_scheduler(settings: Settings, platform: Platform, spec: ModelSpec, serving: bool) -> None:
    source = f"{platform.name} default"
    settings.fill("async_scheduling", platform.async_scheduling, source)
    seqs, tokens = platform.batch_limits(serving=serving)
    # An image whose tokens see each other must fit a step beside the sequences that decode.
    if settings["pipeline_parallel_size"] > 1 and not (spec.vision and spec.vision.looks_ahead):
        tokens, source = min(tokens, platform.pipeline_tokens), "pipeline_parallel_size"
    if settings["performance_mode"] == "throughput":
        seqs, tokens, source = 2 * seqs, 2 * tokens, "performance_mode"
    settings.fill("max_num_seqs", seqs, source)
    # Without chunking, the longest prompt has to fit one step.
    whole_prompt = 0 if settings["enable_chunked_prefill"] else settings["max_model_len"]
    settings.fill("max_num_batched_tokens", max(tokens, whole_prompt, settings["max_num_seqs"]), source)
    if settings["max_num_batched_tokens"] < whole_prompt:
        raise ConfigError(
            f"max_num_batched_tokens ({settings['max_num_batched_tokens']}) must be at least max_model_len "
            f"({whole_prompt}) when enable_chunked_prefill is off"
        )


def _resolve_tiers(settings: Settings) -> None:
    for name in ("kv_offloading_size", "kv_offloading_dir", "kv_transfer_config", "num_prefill_replicas"):
        if settings[name] and not settings["enable_prefix_caching"]:
            raise ConfigError(
                f"{name} passes on the blocks of the prefix cache, which is off by enable_prefix_caching or "
                "for this model; leave it out"
            )
    if settings.is_explicit("kv_offloading_dir_size") and not settings["kv_offloading_dir"]:
        logger.warning("kv_offloading_dir_size has no effect without kv_offloading_dir")
    if settings["kv_transfer_config"] and (transfer := settings.build(EngineConfig).kv_transfer_config):
        connector_path(transfer)
    if settings["kv_events_config"] and (events := settings.build(EngineConfig).kv_events_config):
        if not events.enable_kv_cache_events:
            logger.warning("kv_events_config has no effect unless its enable_kv_cache_events is true")
        elif not settings["enable_prefix_caching"]:
            logger.warning("kv_events_config tells of the prefix cache, which is off")


def _stays_on_reference(settings: Settings) -> bool:
    custom_ops = CompilationConfig(custom_ops=settings["custom_ops"]).enabled_custom_ops()
    return settings["optimization_level"] == 0 and not custom_ops


def _interpreted() -> bool:
    return bool(environment.read("TRITON_INTERPRET", bool))


def _resolve_kernels(settings: Settings, platform: Platform) -> None:
    if _stays_on_reference(settings):
        settings.fill("kernel_backend", "reference", "-O0")
    settings.fill("kernel_backend", platform.kernel_backend, f"{platform.name} default")
    name = settings["kernel_backend"]
    if name not in ("reference", platform.kernel_backend) and not (name == "triton" and _interpreted()):
        raise ConfigError(
            f"kernel_backend must be {platform.kernel_backend} or reference on {platform.name}; got {name}"
        )
    if name == "triton" and not backends.is_installed("triton"):
        raise ConfigError(
            "kernel_backend triton needs the triton package; install the one that matches torch, or use -O0"
        )


def _resolve_attention(settings: Settings, platform: Platform, spec: ModelSpec) -> backends.AttentionBackend:
    dtype = settings["dtype"]
    if dtype == "auto":
        dtype = platform.auto_dtype(spec.checkpoint_dtype or "float32")
    if platform.name == "cuda" and dtype == "float16" and spec.architecture.startswith(_OVERFLOW_IN_FLOAT16):
        raise ConfigError(
            f"The activations of {spec.architecture} overflow in float16. "
            "Set dtype to bfloat16, or to float32 on a GPU before sm_80."
        )
    needs = backends.AttentionNeeds(
        platform.name,
        platform.capability,
        dtype,
        spec.head_dim,
        settings["block_size"],
        _interpreted(),
        settings["kv_cache_dtype"],
        spec.attention_features,
    )
    if _stays_on_reference(settings):
        settings.fill("attention_backend", "reference", "-O0")
    settings.fill("attention_backend", platform.attention_backend, f"{platform.name} default")
    backend = backends.require_attention_backend(settings["attention_backend"], needs)
    settings.refine("attention_backend", backend.name)
    settings.fill("block_size", backend.default_block_size, f"{backend.name} attention")
    return backend
