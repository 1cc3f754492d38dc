"""compiled-llm check"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments
from model_executor.config import ShardConfig

if TYPE_CHECKING:
    from model_executor.loader.survey import Survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)


def run(namespace: argparse.Namespace) -> int:
    from model_executor.checkpoint import CheckpointError
    from model_executor.loader.survey import survey

    args = read_engine_arguments(namespace, EngineArgs)
    try:
        config = args.create_engine_config()
        parallel = config.parallel_config
        ranks, partition = parallel.tensor_parallel_size, parallel.stage_layers
        shards = [ShardConfig(0, ranks, stage, partition) for stage in range(parallel.pipeline_parallel_size)]
        stages = [survey(replace(config.runner_config(), shard=shard)) for shard in shards]
    except CheckpointError as refusal:
        print(f"runs     no: {refusal}")
        return 1
    found = max(stages, key=lambda stage: stage.weight_bytes)
    spec, longest, device = found.spec, found.context.max_model_len, config.device_config.device
    # The CPU holds every rank.
    held, where = (
        (stages * ranks, "") if device == "cpu" else ([found], " on each GPU" * (parallel.world_size > 1))
    )
    weights, state = sum(each.weight_bytes for each in held), sum(each.state_bytes(longest) for each in held)
    available = _available(device)
    fits = weights + sum(each.state_bytes(1) for each in held) <= available
    how = f"{spec.architecture}, {'imported from Transformers' if spec.recipe else 'built in'}"
    print(f"runs     yes: {how}" if fits else f"runs     no: {how}, but its weights do not fit")
    if spec.vision:
        print("images   yes")
    print(f"weights  {_size(weights)}{where}")
    if partition:
        print(f"stages   {', '.join(map(str, partition))} layers")
    types = " and ".join(sorted({part.dtype for each in stages for part, _ in each.state.tensors}))
    cache = f"{_size(state)} in {types.replace('uint8', 'fp8')} for each sequence of {longest} tokens"
    print(f"cache    {cache if types else 'none'}")
    print(f"memory   {_size(weights + state)} for both, of {_size(available)} free on {device}")
    for remark in list(_slow_parts(config, found)) or ["nothing that we know of"]:
        print(f"slow     {remark}")
    return 0 if fits else 1


def _available(device: str) -> int:
    import torch

    from kv.sizing import host_memory_available

    return torch.cuda.mem_get_info()[0] if device == "cuda" else host_memory_available()


def _slow_parts(config: EngineConfig, found: "Survey") -> Iterator[str]:
    from model_executor.models.recipe.leftovers import left_to_aten

    if config.optimization_level == 0:
        yield "everything, as -O0 compiles nothing"
    elif found.context.ops.attention_backend == "reference":
        yield "attention, which runs in plain PyTorch"
    if (recipe := found.spec.recipe) is None:
        return
    for each in left_to_aten(recipe):
        if each.is_slow:
            yield f"no kernel of ours does {', '.join(each.ops)} at {Path(each.file).name}:{each.line}"
    if "a value size of its own" in found.spec.attention_features:
        yield "long contexts, if the model has latent attention: keys and values are cached in full"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
