"""Finds the class for a checkpoint's architecture."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.checkpoint.quantization import declared_quantization
from model_executor.models.hf_config import HFConfig, UnsupportedError
from model_executor.models.rope_config import without_overridden_rope
from model_executor.models.spec import ModelSpec

if TYPE_CHECKING:
    from model_executor.models.base import CausalLM

_MODELS = {
    "Gemma2ForCausalLM": "model_executor.models.gemma2:Gemma2",
    "Gemma3ForCausalLM": "model_executor.models.gemma3:Gemma3",
    "Gemma3ForConditionalGeneration": "model_executor.models.gemma3:Gemma3Multimodal",
    "GPT2LMHeadModel": "model_executor.models.gpt2:GPT2",
    "LlamaForCausalLM": "model_executor.models.llama:Llama",
    "MistralForCausalLM": "model_executor.models.mistral:Mistral",
    "Phi3ForCausalLM": "model_executor.models.phi3:Phi3",
    "Qwen2ForCausalLM": "model_executor.models.qwen:Qwen2",
    "Qwen3ForCausalLM": "model_executor.models.qwen:Qwen3",
    "Qwen3MoeForCausalLM": "model_executor.models.qwen3_moe:Qwen3Moe",
}
_IMPORTED = "model_executor.models.recipe.model:ImportedModel"
_POOLING = "model_executor.models.recipe.model:ImportedPoolingModel"
_NO_PART_OF_SPEC = ("eos_token_id", "quantization_config")


class NoFamilyError(UnsupportedError):
    """No built-in family has the checkpoint's architecture."""


def register_model(architecture: str, class_path: str) -> None:
    """`class_path` is "module:Class", a `CausalLM` that is imported when a checkpoint needs it."""
    _MODELS[architecture] = class_path


def model_class(spec: ModelSpec) -> type["CausalLM"]:
    if spec.pooling:
        return pkgutil.resolve_name(_POOLING)
    return pkgutil.resolve_name(_IMPORTED if spec.recipe else _MODELS[spec.architecture])


def read_config(checkpoint: Checkpoint, hf_overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    values = checkpoint.read_json("config.json")
    if values is None:
        raise CheckpointError(f"{checkpoint.name!r} has no config.json")
    declared_quantization(checkpoint, hf_overrides or {})  # refuses a method that we lack
    return _overridden(values, hf_overrides or {})


def read_spec(checkpoint: Checkpoint, hf_overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    """As a built-in family, or a plugin's, reads it."""
    values = read_config(checkpoint, hf_overrides)
    named = HFConfig(values, checkpoint.name).items("architectures", str)
    architecture = next((name for name in named if name in _MODELS), None)
    if architecture is None:
        problem = f"the architecture {', '.join(named)}" if named else "no architecture"
        raise NoFamilyError(
            f"{checkpoint.name!r} names {problem}; these are built in: {', '.join(sorted(_MODELS))}"
        )
    return pkgutil.resolve_name(_MODELS[architecture]).parse_spec(HFConfig(values, architecture))


def idle_overrides(
    checkpoint: Checkpoint, hf_overrides: Mapping[str, Any], spec: ModelSpec
) -> dict[str, Collection[str]]:
    """The keys that config.json lacks and that change nothing, each with the keys that it has there."""
    if not hf_overrides or spec.recipe:  # spares most starts a second read of the file
        return {}
    idle = {}
    for key, stored, others in _new_keys(checkpoint.read_json("config.json") or {}, hf_overrides):
        with contextlib.suppress(CheckpointError):  # then it is needed
            if read_spec(checkpoint, others) == dataclasses.replace(spec, vision=None):
                idle[key] = stored
    return idle


def _new_keys(
    values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Iterator[tuple[str, Collection[str], dict[str, Any]]]:
    """With each come the stored keys beside it, and the overrides without it."""
    for key, value in overrides.items():
        others = {other: overrides[other] for other in overrides if other != key}
        if key in _NO_PART_OF_SPEC:
            continue
        if key not in values:
            yield key, values.keys(), others
        elif isinstance(value, Mapping) and isinstance(values[key], Mapping):
            for inner, stored, rest in _new_keys(values[key], value):
                yield inner, stored, {**others, key: rest}


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = without_overridden_rope(values, overrides)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _overridden(merged[key], value) if nested else value
    return merged
