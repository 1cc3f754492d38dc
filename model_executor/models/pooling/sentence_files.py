"""Reads the files that sentence-transformers saves beside a model. What they ask and we lack is refused."""

import json
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.models.hf_config import HFConfig
from model_executor.models.pooling.spec import MODES, Dense, PoolingSpec

MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_OLD_KEYS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_MODEL_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The arguments for Transformers that a model's file may hold, by their old and new names.
_ARGUMENTS = ("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
_HARMLESS_ARGUMENTS = ("trust_remote_code", "use_fast", "padding", "padding_side", "pad_to_multiple_of")
_USUAL_ARGUMENTS = (("truncation", True), ("truncation", "longest_first"), ("add_special_tokens", True))
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def read_sentence_files(checkpoint: Checkpoint) -> PoolingSpec:
    settings = checkpoint.read_json(_SETTINGS) or {}
    prompts, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise CheckpointError(f"{_SETTINGS}: prompts must map names to texts")
    if default is not None and default not in prompts:
        raise CheckpointError(f"{_SETTINGS}: default_prompt_name is {default!r}, which prompts lacks")
    found = PoolingSpec(
        task="classify" if settings.get("model_type") == "CrossEncoder" else "embed",
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=default,
    )
    for number, (kind, folder) in enumerate(_modules(checkpoint)):
        if kind == "Transformer" and not number and not folder:
            found = _with_model(found, next(filter(None, map(checkpoint.read_json, _MODEL_FILES)), {}))
        elif kind == "Pooling" and number == 1:
            found = _with_pooling(found, _config_of(checkpoint, folder), folder)
        elif kind in ("Dense", "Normalize") and found.modes:
            layer = _dense(_config_of(checkpoint, folder), folder) if kind == "Dense" else None
            found = replace(found, layers=(*found.layers, layer))
        elif kind != "Dropout":
            raise CheckpointError(
                f"{MODULES} of {checkpoint.name!r} has the module {kind} in {folder or '.'!r}. Supported is "
                "a Transformer in the model's own folder, then Pooling, and then any Dense and Normalize. "
                'To generate with a model that can, pass runner="generate"'
            )
    if found.task == "classify" or not found.modes:
        return found
    if (size := settings.get("truncate_dim")) is not None:
        if type(size) is not int or size < 1:
            raise CheckpointError(f"{_SETTINGS}: truncate_dim must be a positive integer; got {size!r}")
        return replace(found, truncate_dim=size, use_activation=False)
    normalizes = found.layers[-1:] == (None,)
    return replace(found, layers=found.layers[:-1] if normalizes else found.layers, use_activation=normalizes)


def score_activation(checkpoint: Checkpoint, config: HFConfig) -> str | None:
    """That of a reranker, from wherever a release of sentence-transformers has saved it."""
    path = (
        (checkpoint.read_json(_SETTINGS) or {}).get("activation_fn")
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return path and _activation(path, ("Identity", "Sigmoid", "Tanh", "Softmax")).lower()


def _activation(path: Any, known: tuple[str, ...]) -> str:
    if not str(path).startswith("torch.") or (name := str(path).rpartition(".")[2]) not in known:
        raise CheckpointError(f"the activation {path!r} is not supported; torch's {', '.join(known)} are")
    return name


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    if (path := checkpoint.file(MODULES)) is None:
        return []
    try:
        listed = [(each["type"], PurePosixPath(each["path"])) for each in json.loads(path.read_bytes())]
        if any(folder.is_absolute() or ".." in folder.parts for _, folder in listed):
            raise ValueError("a path leads out of the model's folder")
        return [
            (
                kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind,
                "/".join(folder.parts),
            )
            for kind, folder in listed
        ]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"cannot read {path} as a list of modules: {error!r}") from error


def _config_of(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    if (values := checkpoint.read_json(f"{folder}/config.json")) is None:
        raise CheckpointError(f"{checkpoint.name!r} lacks {folder}/config.json, which {MODULES} names")
    return values


def _with_model(found: PoolingSpec, values: dict[str, Any]) -> PoolingSpec:
    task = values.get("transformer_task") or "feature-extraction"
    if task not in ("feature-extraction", "sequence-classification"):
        raise CheckpointError(f"{_MODEL_FILES[0]}: the transformer_task {task!r} is not supported")
    if "message" in (values.get("modality_config") or ()):
        raise CheckpointError(f"{_MODEL_FILES[0]}: texts that go through a chat template are not supported")
    calls = HFConfig(values, _MODEL_FILES[0]).section("processing_kwargs")
    sections = [HFConfig(values, _MODEL_FILES[0]).section(key) for key in _ARGUMENTS]
    length = values.get("max_seq_length")
    for section in (*sections, calls.section("common"), calls.section("text")):
        for key, value in section.values.items():
            if key in ("model_max_length", "max_length"):
                length = value
            elif key not in _HARMLESS_ARGUMENTS and (key, value) not in _USUAL_ARGUMENTS:
                raise CheckpointError(
                    f"{_MODEL_FILES[0]}: the argument {key}={value!r} for Transformers is not supported; "
                    "move it to config.json or tokenizer_config.json"
                )
    return replace(found, length=length, lower_case=bool(values.get("do_lower_case")))


def _with_pooling(found: PoolingSpec, values: dict[str, Any], folder: str) -> PoolingSpec:
    old = [mode for mode, key in zip(MODES, _OLD_KEYS, strict=True) if values.get(f"pooling_mode_{key}")]
    named = values.get("pooling_mode") or old or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    if any(mode not in MODES for mode in modes):
        raise CheckpointError(
            f"{folder}/config.json: pooling_mode is {named!r}; known are {', '.join(MODES)}"
        )
    return replace(found, modes=modes, pools_prompt=bool(values.get("include_prompt", True)))


def _dense(values: dict[str, Any], folder: str) -> Dense:
    sizes = values.get("in_features"), values.get("out_features")
    if not isinstance(sizes[0], int) or not isinstance(sizes[1], int):
        raise CheckpointError(f"{folder}/config.json needs the integers in_features and out_features")
    if values.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise CheckpointError(f"{folder}/config.json: only a Dense on the sentence_embedding is supported")
    activation = _activation(values.get("activation_function", "torch.nn.Tanh"), _DENSE_ACTIVATIONS)
    bias, residual = bool(values.get("bias", True)), bool(values.get("use_residual"))
    return Dense(folder, sizes[0], sizes[1], bias, activation, residual)
