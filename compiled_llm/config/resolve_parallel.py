"""Chooses where the ranks run, and refuses a number of them that the model or the machine cannot take."""

import logging
import sys

from compilation.errors import ConfigError
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.settings import Settings
from model_executor.models.spec import ModelSpec
from model_executor.platforms import Platform

logger = logging.getLogger(__name__)


def resolve_parallel(settings: Settings, platform: Platform, spec: ModelSpec) -> None:
    parallel = settings.build(ParallelConfig)
    size, one_replica = parallel.tensor_parallel_size, len(parallel.replicas) == 1
    if one_replica and parallel.ray_address is not None:
        settings.fill("distributed_executor_backend", "ray", "ray_address")
    settings.fill(
        "distributed_executor_backend", "mp" if parallel.world_size > 1 else "uni", parallel.world_size_name
    )
    backend = settings["distributed_executor_backend"]
    if one_replica and parallel.ray_address is not None and backend != "ray" and not _in_ray_actor():
        raise ConfigError(
            f"ray_address is given, but distributed_executor_backend {backend} runs on this machine; "
            "use the backend ray, or leave ray_address out"
        )
    if obstacle := _obstacle(spec, size):
        raise ConfigError(f"tensor_parallel_size {size} {obstacle}; use {_sizes_up_to(spec, spec.num_heads)}")
    if parallel.pipeline_parallel_size > 1:
        _resolve_stages(settings, parallel, spec)
    # A replica's ranks run on whichever machine it is placed on, and are counted there.
    if backend == "mp" and one_replica and parallel.ranks_per_node > (devices := platform.device_count()):
        alone = parallel.world_size == size and parallel.nnodes == 1
        raise ConfigError(
            f"{parallel.world_size_name} is {parallel.world_size}, but each rank needs a "
            f"{platform.device_noun} and this process can use {devices}; use "
            f"{_sizes_up_to(spec, devices) if alone else 'fewer'}, or more machines through nnodes or "
            "ray_address"
        )
    if backend != "uni":
        _require_importable(settings, backend)
    if one_replica and (number := parallel.replicas.start):
        # With one seed, replicas would give a repeated request the same samples.
        settings.refine("seed", (settings["seed"] + number) % 2**63)


def _resolve_stages(settings: Settings, parallel: ParallelConfig, spec: ModelSpec) -> None:
    from model_executor.models.partition import partition

    counts = partition(spec, parallel.pipeline_parallel_size, parallel.pipeline_layer_partition)
    settings.fill("pipeline_layer_partition", counts, "model")
    if settings["async_scheduling"] and settings.is_explicit("async_scheduling"):
        logger.warning("async_scheduling is off: a pipeline has a step in flight for each stage instead")
    settings.override("async_scheduling", False, "pipeline_parallel_size")


def _in_ray_actor() -> bool:
    """As a replica is, which the address has served to place."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def _obstacle(spec: ModelSpec, size: int) -> str | None:
    if spec.num_heads % size:
        return f"does not divide the model's {spec.num_heads} attention heads"
    if spec.num_kv_heads % size and size % spec.num_kv_heads:
        return f"neither divides the model's {spec.num_kv_heads} key/value heads nor is a multiple of them"
    for layer in spec.layers:
        if (inner := (layer.experts or spec).intermediate_size) % size:
            return f"does not divide the model's intermediate size of {inner}"
    return None


def _sizes_up_to(spec: ModelSpec, most: int) -> str:
    *others, last = (str(size) for size in range(1, most + 1) if not _obstacle(spec, size))
    return f"{', '.join(others)} or {last}" if others else last


def _require_importable(settings: Settings, backend: str) -> None:
    paths = [*settings["custom_passes"], *settings["inductor_passes"].values(), settings["backend"]]
    for path in paths:
        if path.startswith(("__main__:", "__main__.")):
            raise ConfigError(
                f"{path} is defined in the main script, which ranks under {backend} do not run; "
                "move it to a module that they can import"
            )
