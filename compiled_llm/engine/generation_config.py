"""What a checkpoint says about generating: its end-of-sequence ids and its preferred sampling."""

from dataclasses import dataclass
from typing import Any

from compilation.errors import ConfigError, suggest
from compiled_llm.requests.inputs import RequestError, is_integer
from compiled_llm.requests.sampling_params import SamplingParams
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import LoadConfig, ModelConfig

_FILE = "generation_config.json"
_PARAMETER_OF_KEY = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
_OVERRIDES = _PARAMETER_OF_KEY | {name: name for name in ("presence_penalty", "frequency_penalty")}


@dataclass(frozen=True)
class GenerationConfig:
    eos_token_ids: frozenset[int]
    default_params: SamplingParams
    # None if the model names none. `default_params` then has a limit that a server should not take.
    max_new_tokens: int | None


def load_generation_config(model: ModelConfig, load: LoadConfig) -> GenerationConfig:
    checkpoint = Checkpoint(model.model, model.revision, load.download_dir, model.hf_token)
    architecture = (checkpoint.read_json("config.json") or {}) | model.hf_overrides
    if model.generation_config in ("auto", "vllm"):
        generation = checkpoint.read_json(_FILE) or {}
    elif (found := Checkpoint(model.generation_config).read_json(_FILE)) is not None:
        generation = found
    else:
        raise CheckpointError(f"generation_config={model.generation_config!r} holds no {_FILE}")

    sources = (architecture, architecture.get("text_config") or {}, generation)
    eos_token_ids = frozenset(token_id for source in sources for token_id in _eos_token_ids(source))
    preferred = {} if model.generation_config == "vllm" else generation
    values = {
        name: preferred[key] for key, name in _PARAMETER_OF_KEY.items() if preferred.get(key) is not None
    } | _overrides(model.override_generation_config)
    try:
        return GenerationConfig(eos_token_ids, SamplingParams(**values), values.get("max_tokens"))
    except RequestError as error:
        raise CheckpointError(
            f"in {_FILE}, {error}; generation_config='vllm' ignores its sampling"
        ) from error


def _overrides(given: dict[str, Any]) -> dict[str, Any]:
    for key in given.keys() - _OVERRIDES.keys():
        raise ConfigError(f"override_generation_config has no key {key!r}{suggest(key, _OVERRIDES)}")
    values = {_OVERRIDES[key]: value for key, value in given.items() if value is not None}
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise ConfigError(f"in override_generation_config, {error}") from None
    return values


def _eos_token_ids(source: dict[str, Any]) -> list[int]:
    value = source.get("eos_token_id")
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(map(is_integer, token_ids)):
        raise CheckpointError(f"the model's eos_token_id must be an integer or a list of them; got {value!r}")
    return token_ids
