"""Chooses what runs a checkpoint: a built-in family, or a recipe that is imported from Transformers."""

from dataclasses import replace

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import LoadConfig, ModelConfig, RunnerConfig
from model_executor.models.hf_config import UnsupportedError
from model_executor.models.pooling.detection import find_pooling
from model_executor.models.registry import NoFamilyError, read_spec
from model_executor.models.spec import ModelSpec
from model_executor.models.vision.detection import find_vision


def find_spec(
    checkpoint: Checkpoint,
    model: ModelConfig,
    load: LoadConfig,
    compilation: CompilationConfig,
    ranks: int = 1,
) -> ModelSpec:
    """Reads no weights."""
    refusal, pooling = None, find_pooling(checkpoint, model)
    if pooling and model.model_impl == "vllm":
        raise UnsupportedError("a pooling model runs only through the importer; leave model_impl out")
    is_dummy = load.load_format == "dummy"
    vision = None if pooling else find_vision(checkpoint, model, is_dummy)
    if model.model_impl != "transformers" and not pooling:
        try:
            return replace(read_spec(checkpoint, model.hf_overrides), vision=vision)
        except UnsupportedError as error:
            if model.model_impl == "vllm":
                raise UnsupportedError(
                    f"{error}. With model_impl auto, Transformers' own code is tried"
                ) from None
            refusal = error
    from model_executor.models.recipe.store import imported_spec

    try:
        cache = CompileCache(compilation, announce=False)
        return imported_spec(checkpoint, model, cache, ranks, is_dummy, pooling, vision)
    except CheckpointError as error:
        if refusal is None or isinstance(refusal, NoFamilyError):
            raise
        raise CheckpointError(f"{refusal}. Besides, {error}") from error


def spec_for(checkpoint: Checkpoint, config: RunnerConfig) -> ModelSpec:
    return find_spec(checkpoint, config.model, config.load, config.compilation, config.shard.size)
