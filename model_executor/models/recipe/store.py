"""Finds a model's recipe in the compile cache, and has the importer make one if there is none."""

import functools
import json
import sys
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from compilation.cache.entry import UnusableEntryError, checksum
from compilation.cache.factors import package_checksum
from compilation.cache.store import CompileCache
from model_executor.checkpoint import Checkpoint
from model_executor.config import ModelConfig
from model_executor.layers.attention import Heads
from model_executor.models.hf_config import HFConfig
from model_executor.models.pooling.detection import completed
from model_executor.models.pooling.spec import PoolingSpec
from model_executor.models.recipe.data import Recipe
from model_executor.models.registry import read_config
from model_executor.models.spec import LayerSpec, ModelSpec
from model_executor.models.vision.spec import VisionSpec

# For a model without attention. Its length has no natural limit, but a reply that never ends should.
_NO_ATTENTION, _RECURRENT_DEFAULT_LENGTH = Heads(1, 1, 64, 1.0), 32768
# The last recipe that this process made. A start asks for it more than once, and the cache may be off.
_latest: dict[str, Recipe] = {}


def imported_spec(
    checkpoint: Checkpoint,
    model: ModelConfig,
    cache: CompileCache,
    ranks: int,
    dummy: bool,
    pooling: PoolingSpec | None = None,
    vision: VisionSpec | None = None,
) -> ModelSpec:
    values = read_config(checkpoint, model.hf_overrides)
    stored = {} if dummy else {name: list(each.shape) for name, each in checkpoint.tensor_headers().items()}
    trained, limit = _varying_rope(values)
    rope_length = trained and min(max(trained, model.max_model_len or 0), limit)
    task = "generate" if pooling is None else "classify" if pooling.has_head else "embed"
    image_levels = vision.num_levels if vision else 0
    factors = {
        "task": task,
        "image_levels": image_levels,
        "config": checksum(json.dumps(values, sort_keys=True, default=repr).encode()),
        "tensors": checksum(json.dumps(stored, sort_keys=True).encode()),
        "ranks": ranks,
        "rope_length": rope_length,
        "own_code": _own_code(checkpoint, values, model.trust_remote_code),
        "libraries": {name: version(name) for name in ("transformers", "torch")},
        "source": {package: package_checksum(package) for package in ("model_executor", "compilation")},
    }

    def build(folder: Path) -> None:
        if (key := json.dumps(factors)) not in _latest or _changed_source(_latest[key]):
            from model_executor.models.importer.steps import import_model

            recipe = import_model(
                checkpoint,
                values,
                stored,
                model.trust_remote_code,
                ranks,
                rope_length or None,
                task,
                image_levels,
            )
            _latest.clear()
            _latest[key] = recipe
        _latest[key].write(folder)

    def load(folder: Path) -> Recipe:
        if changed := _changed_source(recipe := Recipe.read(folder)):
            raise UnusableEntryError(f"{changed} has changed")
        return recipe

    recipe = cache.fetch("recipe", factors, build, load)
    config = HFConfig(values, checkpoint.name)
    # Only a recipe that is proved for the whole table says that another one could go further.
    longest = limit if recipe.context == rope_length else recipe.context
    spec = _summary(
        recipe, ranks, config.dtype() or config.section("text_config").dtype(), longest, trained or None
    )
    spec = replace(spec, vision=vision)
    return replace(spec, pooling=completed(pooling, recipe.encoder)) if pooling and recipe.encoder else spec


def _summary(
    recipe: Recipe, ranks: int, dtype: str | None, longest: int, default_length: int | None
) -> ModelSpec:
    sites = [*recipe.parts("attention"), *recipe.parts("latent")]
    heads = [Heads(*site["heads"]) for site in sites]
    features = {need for site in sites for need in site["needs"]}
    features |= {"chunks" for each in heads if each.chunk} | {
        "a value size of its own" for each in heads if each.value_dim != each.dim
    }
    (head,), widest = (
        recipe.head.get("weights", [""]),
        max(heads, key=lambda each: each.dim, default=_NO_ATTENTION),
    )
    default_length = default_length if heads or recipe.encoder else _RECURRENT_DEFAULT_LENGTH
    source = recipe.tied.get(head, head)
    return ModelSpec(
        architecture=recipe.architecture,
        checkpoint_dtype=dtype,
        vocab_size=recipe.head_features,
        hidden_size=recipe.hidden_size,
        intermediate_size=ranks,
        num_heads=widest.queries * ranks,
        num_kv_heads=widest.kv * ranks,
        head_dim=widest.dim,
        max_position_embeddings=longest,
        layers=tuple(LayerSpec(None, each.window or each.chunk) for each in heads),
        norm_eps=0,
        activation="",
        tie_embeddings=any(part["name"] == source for part in recipe.parts("embedding")),
        attention_scale=widest.scale,
        logit_softcap=recipe.softcap,
        default_length=default_length and min(default_length, longest),
        attention_features=tuple(sorted(features)),
        is_recurrent=any([*recipe.parts("conv"), *recipe.parts("scan")]),
        recipe=recipe,
        recipe_checksum=checksum(recipe.program_text().encode()),
    )


def _changed_source(recipe: Recipe) -> str | None:
    for name, expected in recipe.sources.items():
        if not Path(name).is_file() or checksum(Path(name).read_bytes()) != expected:
            return name
    return None


def _own_code(checkpoint: Checkpoint, values: Mapping[str, Any], is_trusted: bool) -> list[str]:
    """What tells a user's model from Transformers' own. To register one, a process imports that."""
    found = []
    if is_trusted and "auto_map" in values:
        found += ["remote", *(checksum(path.read_bytes()) for path in checkpoint.code_files())]
    if "transformers.models.auto.modeling_auto" in sys.modules:
        from model_executor.models.importer.transformers_internals import registered_classes

        found += map(_fingerprint, registered_classes(values))
    return found


@functools.cache
def _fingerprint(kind: type) -> str:
    """A class without a source file, as in a notebook, is like no other."""
    path = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    source = f"{path.resolve()} {checksum(path.read_bytes())}" if path.is_file() else uuid.uuid4().hex
    return f"{kind.__qualname__} {source}"


def _varying_rope(values: Mapping[str, Any]) -> tuple[int, int]:
    """Of a RoPE that changes with a sequence's length: the length up to which it does not, and its limit."""
    for config, rope in _rope_settings(HFConfig(values, "")):
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "dynamic":
            trained = config.size("max_position_embeddings")
            return trained, int(trained * rope.number("factor", 1))
        if kind in ("longrope", "su"):
            limit, key = config.size("max_position_embeddings"), "original_max_position_embeddings"
            return config.size(key, rope.size(key, limit)), limit
    return 0, 0


def _rope_settings(config: HFConfig) -> Iterator[tuple[HFConfig, HFConfig]]:
    for each in (
        (config, config.section("text_config"))
        if isinstance(config.get("text_config"), Mapping)
        else (config,)
    ):
        for rope in map(each.section, ("rope_scaling", "rope_parameters")):
            yield each, rope
            yield from (
                (each, rope.section(key)) for key in rope.values if isinstance(rope.get(key), Mapping)
            )
