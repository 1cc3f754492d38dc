"""The RoPE settings of config.json: `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""

from collections.abc import Mapping
from typing import Any

from model_executor.checkpoint import CheckpointError
from model_executor.layers.rope_spec import RopeSpec
from model_executor.models.hf_config import HFConfig, UnsupportedError, malformed

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_TRAINED_LENGTH = "original_max_position_embeddings"
_FORMS = ("rope_parameters", "rope_scaling")
# What belongs to the model whatever its scaling: the key inside a section, and the one beside it.
_UNSCALED = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
_UNSCALED_OF_LAYER_TYPE = {
    "full_attention": _UNSCALED,
    "sliding_attention": {"rope_theta": "rope_local_base_freq"},
}


def without_overridden_rope(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A setting has several spellings, and a stored one must neither hide an override nor blend with it."""
    values = dict(stored)
    if not overrides.keys() & {*_FORMS, *_UNSCALED, "rope_local_base_freq"}:
        return values
    if "text_config" in stored:
        raise CheckpointError("this model's RoPE settings are in text_config; put them there in hf_overrides")
    for form in _FORMS:
        given = overrides.get(form)
        if isinstance(given, Mapping) and "factor" in given and not given.keys() & {"rope_type", "type"}:
            raise CheckpointError(f"{form} in hf_overrides replaces the model's, so it needs a rope_type")
        if isinstance(section := values.get(form), Mapping):
            values[form] = _lifted(section, _UNSCALED, values)
    if overrides.keys() & _FORMS:
        return {key: value for key, value in values.items() if key not in _FORMS}
    return values


def _lifted(section: Mapping[str, Any], names: Mapping[str, str], outer: dict[str, Any]) -> dict[str, Any]:
    """The section without the keys in `names`, which move to `outer`, where an override replaces them."""
    rest: dict[str, Any] = {}
    for key, value in section.items():
        if key in _UNSCALED_OF_LAYER_TYPE and isinstance(value, Mapping):
            rest[key] = _lifted(value, _UNSCALED_OF_LAYER_TYPE[key], outer)
        elif key in names and value is not None:
            outer[names[key]] = value
        else:
            rest[key] = value
    return rest


def rope_settings(config: HFConfig) -> HFConfig:
    """Both forms as one section with a `rope_type`. `rope_scaling` wins, as in Transformers."""
    new, old = config.section("rope_parameters"), config.section("rope_scaling")
    given = old if old.values else new
    if any(isinstance(value, Mapping) for value in given.values.values()):
        raise UnsupportedError(f"config.json: {config.architecture} cannot take RoPE settings per layer type")
    shared = {
        key: given.get(key, new.get(key, config.get(key))) for key in ("rope_theta", "partial_rotary_factor")
    }
    return given.with_values(rope_type=given.get("rope_type", given.get("type", "default")), **shared)


def read_rope(config: HFConfig, head_dim: int, *, may_be_partial: bool = False) -> RopeSpec:
    config.refuse("rope_interleaved", "interleaved RoPE")
    settings = rope_settings(config)
    settings.refuse("mrope_section", "multimodal RoPE")
    rope_type = settings.get("rope_type")
    if rope_type not in _ROPE_TYPES:
        raise UnsupportedError(
            f"the RoPE type {rope_type!r} is not supported; these are: {', '.join(_ROPE_TYPES)}"
        )
    share = settings.number("partial_rotary_factor", 1.0)
    if share != 1 and not may_be_partial:
        settings.refuse("partial_rotary_factor", "rotating part of a head")
    rotary_dim = int(head_dim * share)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise CheckpointError(f"config.json: RoPE cannot rotate {rotary_dim} of a head's {head_dim} features")
    theta = settings.number("rope_theta", 10000.0)
    if theta <= 1:
        raise malformed("rope_theta", "more than 1", theta)
    return RopeSpec(rope_type, theta, rotary_dim, tuple(sorted(_scaling(config, settings).items())))


def context_length(config: HFConfig, rope: RopeSpec) -> int:
    """Linear and YaRN scaling are switched on without raising `max_position_embeddings` to match."""
    limit, scaling = config.size("max_position_embeddings"), dict(rope.scaling)
    if rope.rope_type not in ("linear", "yarn"):
        return limit
    return max(limit, round(scaling[_TRAINED_LENGTH] * scaling["factor"]))


def _scaling(config: HFConfig, settings: HFConfig) -> dict[str, Any]:
    rope_type = settings.get("rope_type")
    if rope_type == "default":
        return {}
    limit = config.size("max_position_embeddings")
    trained_length = config.size(_TRAINED_LENGTH, settings.size(_TRAINED_LENGTH, limit))
    factor = settings.number("factor", limit / trained_length if rope_type == "yarn" else None)
    scaling: dict[str, Any] = {_TRAINED_LENGTH: trained_length, "factor": factor}
    if rope_type == "llama3":
        low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        if high <= low:
            raise malformed("high_freq_factor", "more than low_freq_factor", high)
        scaling.update(low_freq_factor=low, high_freq_factor=high)
    if rope_type == "yarn":
        for key in ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
            if settings.get(key) is not None:
                scaling[key] = settings.number(key, zero=True)
        scaling["truncate"] = settings.flag("truncate", True)
    return scaling
