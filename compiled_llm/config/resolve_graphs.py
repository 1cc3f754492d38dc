"""Resolves the graph mode, the buckets, and the sizes to compile, which must agree with the buckets."""

import logging

from compilation.config import ATTENTION_OP, CompilationConfig, CompilationMode, CUDAGraphMode
from compilation.errors import ConfigError
from compiled_llm.config.resolve_compilation import force, level_name
from compiled_llm.config.settings import Settings
from model_executor.attention.backends import AttentionBackend
from model_executor.platforms import Platform

logger = logging.getLogger(__name__)

NONE, PIECEWISE, FULL = CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL
FULL_DECODE_ONLY, FULL_AND_PIECEWISE = CUDAGraphMode.FULL_DECODE_ONLY, CUDAGraphMode.FULL_AND_PIECEWISE
_BY_LEVEL = (NONE, PIECEWISE, FULL_AND_PIECEWISE, FULL_AND_PIECEWISE)
_SPECIALISED_AT_O3 = (1, 2, 4, 8)


def resolve_graphs(settings: Settings, platform: Platform, attention: AttentionBackend) -> None:
    _resolve_graph_mode(settings, platform, attention)
    settings.fill("cudagraph_num_of_warmups", platform.graph_warmups, f"{platform.name} default")
    if settings["cudagraph_num_of_warmups"] < platform.graph_warmups:
        force(settings, "cudagraph_num_of_warmups", platform.graph_warmups, f"the least on {platform.name}")
    if settings["cudagraph_mode"] is NONE:
        force(settings, "cudagraph_capture_sizes", [], "cudagraph_mode is NONE")
        force(settings, "max_cudagraph_capture_size", 0, "cudagraph_mode is NONE")
    else:
        _resolve_buckets(settings, platform)
    _resolve_compile_sizes(settings)
    _resolve_compile_ranges(settings)


def _resolve_graph_mode(settings: Settings, platform: Platform, attention: AttentionBackend) -> None:
    if settings["enforce_eager"]:
        force(settings, "cudagraph_mode", NONE, "enforce_eager is set")
    settings.fill("cudagraph_mode", _BY_LEVEL[settings["optimization_level"]], level_name(settings))
    mode, reasons = settings["cudagraph_mode"], []

    def downgrade(changes: dict[CUDAGraphMode, CUDAGraphMode], reason: str) -> None:
        nonlocal mode
        if changes.get(mode, mode) is not mode:
            mode = changes[mode]
            reasons.append(reason)

    if obstacle := platform.graph_obstacle(settings["mode"], settings["kernel_backend"]):
        downgrade(dict.fromkeys(CUDAGraphMode, NONE), obstacle)
    has_pieces = False
    if settings["mode"] is not CompilationMode.VLLM_COMPILE:
        downgrade(
            {PIECEWISE: NONE, FULL_AND_PIECEWISE: FULL_DECODE_ONLY},
            "piecewise graphs need compilation mode 3",
        )
    elif ATTENTION_OP not in settings["splitting_ops"]:
        downgrade(
            {PIECEWISE: NONE, FULL_AND_PIECEWISE: FULL}, "piecewise graphs need attention in splitting_ops"
        )
    else:
        has_pieces = True
    if attention.graph_support == "decode":
        reason = f"a graph can hold {attention.name} attention only for decode"
        downgrade({FULL: FULL_AND_PIECEWISE if has_pieces else FULL_DECODE_ONLY}, reason)
    elif attention.graph_support == "none":
        full_modes = (FULL, FULL_DECODE_ONLY, FULL_AND_PIECEWISE)
        reason = f"a graph cannot hold {attention.name} attention"
        downgrade(dict.fromkeys(full_modes, PIECEWISE if has_pieces else NONE), reason)
    force(settings, "cudagraph_mode", mode, "; ".join(reasons))


def _resolve_buckets(settings: Settings, platform: Platform) -> None:
    budget = settings["max_num_batched_tokens"]
    given, largest = settings["cudagraph_capture_sizes"], settings["max_cudagraph_capture_size"]
    if given is None:
        settings.fill(
            "cudagraph_capture_sizes", _default_buckets(settings, platform), f"{platform.name} default"
        )
    else:
        if largest not in (None, max(given)):
            raise ConfigError(
                f"max_cudagraph_capture_size is {largest}, but the largest of cudagraph_capture_sizes is "
                f"{max(given)}; set only one of them"
            )
        if min(given) > budget:
            raise ConfigError(
                f"cudagraph_capture_sizes needs a size of at most max_num_batched_tokens ({budget})"
            )
        settings.refine("cudagraph_capture_sizes", sorted(set(given)))
        usable = [size for size in settings["cudagraph_capture_sizes"] if size <= budget]
        force(settings, "cudagraph_capture_sizes", usable, f"max_num_batched_tokens is {budget}")
    force(
        settings, "max_cudagraph_capture_size", settings["cudagraph_capture_sizes"][-1], "the largest bucket"
    )


def _default_buckets(settings: Settings, platform: Platform) -> list[int]:
    seqs, budget = settings["max_num_seqs"], settings["max_num_batched_tokens"]
    chosen_limit = settings["max_cudagraph_capture_size"]
    limit = min(chosen_limit or platform.bucket_limit(seqs), budget)
    sizes = {*platform.buckets(limit), seqs, budget, chosen_limit or seqs}
    if settings["performance_mode"] == "interactivity":
        sizes.update(range(1, 33))
    return sorted(size for size in sizes if size <= limit)


def _resolve_compile_sizes(settings: Settings) -> None:
    buckets, budget = settings["cudagraph_capture_sizes"], settings["max_num_batched_tokens"]
    specialise = settings["optimization_level"] == 3 and settings["mode"] is CompilationMode.VLLM_COMPILE
    by_level = [size for size in buckets if size in _SPECIALISED_AT_O3] if specialise else []
    settings.fill("compile_sizes", by_level, level_name(settings))
    sizes = settings.build(CompilationConfig).static_sizes()
    for size in sizes:
        if size > budget:
            raise ConfigError(f"compile_sizes must be at most max_num_batched_tokens ({budget}); got {size}")
        padded = next((bucket for bucket in buckets if bucket >= size), size)
        if padded != size:
            raise ConfigError(
                f"compile_sizes holds {size}, which would never run, as such a step is padded to {padded}; "
                f"use {padded}, or add {size} to cudagraph_capture_sizes"
            )
    settings.refine("compile_sizes", sizes)


def _resolve_compile_ranges(settings: Settings) -> None:
    budget = settings["max_num_batched_tokens"]
    endpoints = settings["compile_ranges_endpoints"] or []
    if beyond := [end for end in endpoints if end > budget]:
        logger.warning(
            "compile_ranges_endpoints: dropping %s, as max_num_batched_tokens is %d", beyond, budget
        )
    settings.refine("compile_ranges_endpoints", sorted({end for end in endpoints if end < budget}))
