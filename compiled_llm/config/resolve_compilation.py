"""Resolves what gets compiled. Overrides beat explicit values, and those beat the level."""

import logging
from typing import Any

from compilation.config import ATTENTION_OP, CUSTOM_OPS, CompilationMode, PassConfig
from compilation.errors import suggest
from compilation.option_types import expand_home, to_json
from compilation.options import options_of
from compiled_llm.config import environment
from compiled_llm.config.settings import Settings
from compiled_llm.plugins import Plugin

logger = logging.getLogger(__name__)

_MODE_3_ONLY = (
    "splitting_ops",
    "compile_sizes",
    "compile_ranges_endpoints",
    "custom_passes",
    # Part of tuning precedes the passes.
    *(name for name in options_of(PassConfig) if name != "tune_kernels"),
)


def level_name(settings: Settings) -> str:
    return f"-O{settings['optimization_level']}"


def force(settings: Settings, name: str, value: Any, reason: str) -> None:
    """Overrides an option, with a warning if that goes against the user's choice."""
    if settings[name] not in (None, value):
        level = logging.WARNING if settings.is_explicit(name) else logging.INFO
        logger.log(level, "%s is %s instead of %s: %s", name, to_json(value), to_json(settings[name]), reason)
    settings.override(name, value, reason)


def resolve_mode(settings: Settings) -> None:
    if settings["enforce_eager"]:
        force(settings, "mode", CompilationMode.NONE, "enforce_eager is set")
    if environment.read("TORCH_COMPILE_DISABLE", bool):
        force(settings, "mode", CompilationMode.NONE, "TORCH_COMPILE_DISABLE is set")
    by_level = CompilationMode.VLLM_COMPILE if settings["optimization_level"] else CompilationMode.NONE
    settings.fill("mode", by_level, level_name(settings))


def resolve_compilation(settings: Settings, plugins: list[Plugin]) -> None:
    _resolve_custom_ops(settings)
    _resolve_passes(settings, plugins)
    settings.fill("splitting_ops", [ATTENTION_OP], "default")
    _warn_about_idle_options(settings)


def _resolve_custom_ops(settings: Settings) -> None:
    entries = settings["custom_ops"]
    for name in (entry[1:] for entry in entries if entry not in ("all", "none")):
        if name not in CUSTOM_OPS:
            logger.warning("custom_ops: there is no op %r%s", name, suggest(name, CUSTOM_OPS))
    if "all" not in entries and "none" not in entries:
        # Inductor fuses plain PyTorch with its neighbours, which it cannot do with an opaque kernel.
        inductor = settings["mode"] is not CompilationMode.NONE and settings["backend"] == "inductor"
        plain = inductor or settings["kernel_backend"] == "reference" or settings["optimization_level"] == 0
        settings.refine("custom_ops", ["none" if plain else "all", *entries])


def _resolve_passes(settings: Settings, plugins: list[Plugin]) -> None:
    runs_passes = settings["mode"] is CompilationMode.VLLM_COMPILE
    for name in options_of(PassConfig):
        if settings[name] is None:
            source = level_name(settings) if runs_passes else f"mode {settings['mode'].value}"
            from_level = 3 if name == "tune_kernels" else 2
            settings.fill(name, runs_passes and settings["optimization_level"] >= from_level, source)
    for plugin in plugins if runs_passes else ():
        settings.extend("custom_passes", plugin.passes, f"plugin {plugin.name}")


def resolve_folders(settings: Settings) -> None:
    from_variable = environment.read("COMPILED_LLM_CACHE_ROOT", str)
    source = "COMPILED_LLM_CACHE_ROOT" if from_variable else "default"
    settings.fill("cache_dir", environment.default_cache_dir(), source)
    if environment.read("COMPILED_LLM_DISABLE_COMPILE_CACHE", bool):
        settings.override("enable_cache", False, "COMPILED_LLM_DISABLE_COMPILE_CACHE")
    if dump_path := environment.read("COMPILED_LLM_DEBUG_DUMP_PATH", str):
        force(settings, "debug_dump_path", expand_home(dump_path), "COMPILED_LLM_DEBUG_DUMP_PATH is set")


def _warn_about_idle_options(settings: Settings) -> None:
    mode = settings["mode"]
    idle = [] if mode is CompilationMode.VLLM_COMPILE else list(_MODE_3_ONLY)
    if mode is CompilationMode.NONE or settings["backend"] != "inductor":
        idle += ["inductor_compile_config", "inductor_passes"]
    for name in idle:
        if settings.is_explicit(name) and settings[name]:
            where = f"mode {mode.value}" + (f" with the {settings['backend']} backend" if mode else "")
            logger.warning("%s has no effect in compilation %s", name, where)
