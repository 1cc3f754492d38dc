"""Decides whether a checkpoint generates or pools, and how, from its files and the user's options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from compilation.errors import ConfigError
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import ModelConfig, PoolerConfig
from model_executor.models.hf_config import HFConfig
from model_executor.models.pooling.sentence_files import MODULES, read_sentence_files, score_activation
from model_executor.models.pooling.spec import Encoder, PoolingSpec
from model_executor.models.registry import read_config

_MODE_OF_TYPE = {"CLS": "cls", "MEAN": "mean", "MAX": "max", "LAST": "lasttoken"}
_ENCODER_HEADS = ("ForMaskedLM", "ForPreTraining")
# Of any other type, a class without a head may be a decoder whose head is tied.
_ENCODER_TYPES = ("bert", "electra", "mpnet")
# Tokenizers without a limit store 1e30.
_NO_LENGTH = 1 << 30


def find_pooling(checkpoint: Checkpoint, model: ModelConfig) -> PoolingSpec | None:
    """None for a model that generates. The result needs `completed` once the model is imported."""
    is_asked = model.convert in ("embed", "classify") or model.pooler_config is not None
    if model.runner == "generate":
        if is_asked:
            raise ConfigError("convert and pooler_config are for pooling, but runner is generate")
        return None
    config = HFConfig(read_config(checkpoint, model.hf_overrides), checkpoint.name)
    named = next(iter(config.items("architectures", str)), "")
    is_classifier = named.endswith("ForSequenceClassification")
    is_encoder = named.endswith(_ENCODER_HEADS) or (
        named.endswith("Model")
        and not named.endswith("LMHeadModel")
        and any(part in str(config.get("model_type")) for part in _ENCODER_TYPES)
    )
    pools = is_asked or model.runner == "pooling" or is_classifier or is_encoder
    if not pools and not checkpoint.has_side_file(MODULES):
        return None
    found = read_sentence_files(checkpoint)
    if is_classifier and not found.modes and model.convert != "embed":
        found = replace(found, task="classify", has_head=True)
    elif model.convert == "embed" and found.task == "classify":
        found = replace(found, task="embed", layers=(), activation="normalize")
    elif not found.modes and "classify" in (model.convert, found.task):
        raise ConfigError(
            f"{checkpoint.name!r} is a {named or 'model'} with no head to classify with; use a checkpoint of "
            "a class that ends in ForSequenceClassification"
        )
    if model.convert == "classify" and found.task == "embed":
        raise ConfigError(f"{checkpoint.name!r} is an embedder, with no head to classify with")
    if found.task == "classify":
        labels = {str(key): str(name) for key, name in config.section("id2label").values.items()}
        found = replace(found, labels=labels, activation=_activation(checkpoint, config, found, labels))
    length = found.length or (checkpoint.read_json("tokenizer_config.json") or {}).get("model_max_length")
    found = replace(
        found,
        length=length if isinstance(length, int) and 0 < length < _NO_LENGTH else None,
        allowed_dimensions=tuple(config.items("matryoshka_dimensions", int)),
    )
    return _with_options(found, model.pooler_config or PoolerConfig())


def completed(pooling: PoolingSpec, encoder: Encoder) -> PoolingSpec:
    usual = encoder.mode or ("lasttoken" if encoder.is_causal else "cls")
    pooling = replace(pooling, encoder=encoder, modes=pooling.modes or (usual,))
    if encoder.is_causal and "cls" in pooling.modes:
        raise ConfigError("CLS pooling reads the first token, which in a decoder sees no other; use LAST")
    width = encoder.width * len(pooling.modes)
    for layer in filter(None, pooling.layers):
        if layer.inputs != width:
            raise CheckpointError(f"{layer.folder} takes {layer.inputs} features, but is given {width}")
        width = layer.outputs
    if pooling.dimensions is not None and (problem := wrong_dimensions(pooling, pooling.dimensions)):
        raise ConfigError(f"pooler_config: {problem}")
    return pooling


def wrong_dimensions(pooling: PoolingSpec, dimensions: int) -> str | None:
    if pooling.task != "embed":
        return "dimensions is for embeddings, and this model classifies"
    if pooling.allowed_dimensions and dimensions not in (*pooling.allowed_dimensions, pooling.width):
        return (
            f"dimensions must be one of {list(pooling.allowed_dimensions)} for this model; got {dimensions}"
        )
    if dimensions > pooling.width:
        return f"dimensions must be at most {pooling.width} for this model; got {dimensions}"
    return None


def _activation(
    checkpoint: Checkpoint, config: HFConfig, found: PoolingSpec, labels: Mapping[str, str]
) -> Any:
    count = found.width if found.layers else len(labels) or config.size("num_labels", 2)
    # Several labels have probabilities, though sentence-transformers records that it leaves them raw.
    if (named := score_activation(checkpoint, config)) and (named != "identity" or count == 1):
        return named
    problem = config.get("problem_type")
    if problem == "regression" and count > 1:
        return "identity"
    return "sigmoid" if count == 1 or problem == "multi_label_classification" else "softmax"


def _with_options(found: PoolingSpec, options: PoolerConfig) -> PoolingSpec:
    return replace(
        found,
        modes=(_MODE_OF_TYPE[options.pooling_type],) if options.pooling_type else found.modes,
        use_activation=found.use_activation if options.use_activation is None else options.use_activation,
        dimensions=options.dimensions,
    )
