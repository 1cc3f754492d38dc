"""Resolves the options whose right value depends on how a model pools."""

from compilation.config import CUDAGraphMode
from compilation.errors import ConfigError
from compiled_llm.config.settings import Settings
from model_executor.models.pooling.spec import PoolingSpec


def resolve_pooling(settings: Settings, pooling: PoolingSpec | None) -> None:
    settings.override("runner", "generate" if pooling is None else "pooling", "model")
    if pooling is None:
        return
    if settings["speculative_config"] is not None:
        raise ConfigError("speculative_config is for a model that generates, and this one pools")
    if not pooling.encoder.is_causal:
        for name in ("enable_chunked_prefill", "enable_prefix_caching"):
            _turn_off(settings, name, "each token of an encoder also depends on those after it")
        if settings["device"] == "cpu" and settings["optimization_level"] >= 2:
            # Every step is a prefill, and one launch list spares a short text the returns to Python.
            settings.fill("cudagraph_mode", CUDAGraphMode.FULL, "model")
    elif pooling.modes != ("lasttoken",):
        _turn_off(settings, "enable_prefix_caching", "it pools over all tokens, and cached ones are skipped")


def _turn_off(settings: Settings, name: str, reason: str) -> None:
    if settings.is_explicit(name) and settings[name]:
        raise ConfigError(f"{name} would give this model wrong results, as {reason}; leave it out")
    settings.override(name, False, "model")
