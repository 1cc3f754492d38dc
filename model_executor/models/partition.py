"""Where to cut a model into the stages of a pipeline."""

import functools
import itertools
import math
from collections.abc import Sequence

from compilation.errors import ConfigError
from model_executor.models.recipe.data import Json, Recipe
from model_executor.models.registry import model_class
from model_executor.models.spec import LayerSpec, ModelSpec

# What a weight of the output projection costs beside one of a layer. Most rows of a prompt never reach it.
_HEAD_SHARE = 0.25


def partition(spec: ModelSpec, stages: int, wanted: Sequence[int] | None = None) -> list[int]:
    """How many layers each stage gets: as `wanted`, or so that all have about the same work."""
    _require_cuttable(spec)
    recipe = spec.recipe
    costs = _imported_costs(recipe) if recipe else [_cost(spec, layer) for layer in spec.layers]
    if stages > len(costs):
        raise ConfigError(f"pipeline_parallel_size is {stages}, but the model has only {len(costs)} layers")
    obstacles = {layer: recipe and _obstacle(recipe, layer) for layer in range(1, len(costs))}
    if wanted is not None:
        if sum(wanted) != len(costs):
            raise ConfigError(
                f"pipeline_layer_partition has {sum(wanted)} layers, but the model has {len(costs)}"
            )
        for cut in itertools.accumulate(wanted[:-1]):
            if obstacles[cut]:
                raise ConfigError(f"pipeline_layer_partition cuts before layer {cut}, but {obstacles[cut]}")
        return list(wanted)
    cuts = [layer for layer, obstacle in obstacles.items() if not obstacle]
    if len(cuts) < stages - 1:
        raise ConfigError(
            f"pipeline_parallel_size is {stages}, but {spec.architecture} can have at most {len(cuts) + 1}, "
            f"as {next(filter(None, obstacles.values()))}"
        )
    costs[-1] += 0 if spec.pooling else _HEAD_SHARE * spec.vocab_size * spec.hidden_size
    return _evenest(costs, cuts, stages)


def _evenest(costs: list[float], cuts: list[int], stages: int) -> list[int]:
    before = [0, *itertools.accumulate(costs)]

    @functools.cache
    def best(first: int, count: int) -> tuple[float, tuple[int, ...]]:
        """The least sum of squared costs from this layer on, and the sizes that give it."""
        if count == 1:
            return (before[-1] - before[first]) ** 2, (len(costs) - first,)
        choices = (
            ((before[cut] - before[first]) ** 2 + rest, (cut - first, *sizes))
            for cut in cuts
            if cut > first
            for rest, sizes in [best(cut, count - 1)]
        )
        return min(choices, default=(math.inf, ()))

    return list(best(0, stages)[1])


def _require_cuttable(spec: ModelSpec) -> None:
    kind = model_class(spec)
    owner = next(each for each in kind.__mro__ if {"forward", "keep_stage"} & vars(each).keys())
    if "keep_stage" not in vars(owner):
        raise ConfigError(
            f"pipeline_parallel_size must be 1 for {spec.architecture}, as its class {owner.__name__} has a "
            "forward of its own and no keep_stage"
        )


def _cost(spec: ModelSpec, layer: LayerSpec) -> float:
    """In weights. A busy step reads nearly all experts."""
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    inner = layer.experts.count * layer.experts.intermediate_size if layer.experts else spec.intermediate_size
    # GPT-2, the one family without rotation, has no gate either.
    return spec.hidden_size * (attention + (3 if layer.rope else 2) * inner)


def _imported_costs(recipe: Recipe) -> list[float]:
    def weights(part: Json) -> int:
        names = [part["name"]] if part["kind"] in ("experts", "latent", "weight") else part.get("weights", ())
        return sum(math.prod(recipe.shapes[name]) for name in names)

    return [
        sum(weights(part) for stage in recipe.stages[first:end] for part in stage.parts)
        for first, end in itertools.pairwise([0, *recipe.layer_starts[1:], len(recipe.stages)])
    ]


def _obstacle(recipe: Recipe, layer: int) -> str | None:
    """Why no stage can begin with this layer."""
    first = recipe.layer_starts[layer]
    before, after = (
        {part["cache"] for stage in stages for part in stage.parts if "cache" in part}
        for stages in (recipe.stages[:first], recipe.stages[first:])
    )
    if before & after:
        return f"layers from {layer} on read the KV cache of a layer before it"
    if any(recipe.row_shapes[number] is None for number in recipe.crossing(first)):
        return f"layers from {layer} on read indices or masks that a layer before it computes"
    return None
