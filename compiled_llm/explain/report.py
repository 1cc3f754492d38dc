"""Compiles with a dump, measures two steps, and gathers it all as plain data."""

import dataclasses
import json
import linecache
import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from compilation.config import CUDAGraphMode
from compilation.dump import Dump
from compilation.report import BucketReport
from compilation.stages import RECORD
from compiled_llm.config.engine import EngineConfig
from compiled_llm.executor import start_runner
from compiled_llm.explain import machine
from compiled_llm.explain.profile import example_steps, profile_kernels, step_seconds
from model_executor.checkpoint import Checkpoint
from model_executor.control import GetCompileReport
from model_executor.models.recipe.leftovers import left_to_aten
from model_executor.models.selection import find_spec

logger = logging.getLogger(__name__)


def build_report(config: EngineConfig, folder: str) -> dict[str, Any]:
    device = config.device_config.device
    with closing(start_runner(_with(config, debug_dump_path=folder))) as runner:
        compiled = runner.control(GetCompileReport())
        steps = example_steps(config, runner)
        seconds = {name: step_seconds(runner, step) for name, step in steps.items()}
    logger.info("Starting again without graphs, since a replay shows no single kernel.")
    ungraphed = _with(config, debug_dump_path=None, cudagraph_mode=CUDAGraphMode.NONE)
    with closing(start_runner(ungraphed)) as runner:
        profile = {
            name: {
                "tokens": step.sequences[0].num_tokens,
                "context": step.sequences[0].start,
                "step_seconds": seconds[name],
                "kernels": [dataclasses.asdict(row) for row in profile_kernels(runner, step, device)],
            }
            # Its cache may be of another size.
            for name, step in example_steps(config, runner).items()
        }
    files = Dump(folder).files()
    records = [path for path in files if f"_{RECORD}" in path.stem and path.suffix == ".json"]
    return {
        "model": config.model_config.model,
        **dataclasses.asdict(compiled),
        "buckets": _with_padding(compiled.buckets),
        "left_to_aten": _left_to_aten(config),
        "machine": machine.describe(device),
        "profile": profile,
        "config": config.to_dict(),
        "files": [path.name for path in files],
        # Only mode 3 has passes and pieces.
        **(json.loads(records[0].read_bytes()) if records else {"stages": [], "code": [], "excerpts": {}}),
    }


def _left_to_aten(config: EngineConfig) -> list[dict[str, Any]] | None:
    """None for a built-in model."""
    model = config.model_config
    checkpoint = Checkpoint(model.model, model.revision, config.load_config.download_dir, model.hf_token)
    ranks = config.parallel_config.tensor_parallel_size
    recipe = find_spec(checkpoint, model, config.load_config, config.compilation_config, ranks).recipe
    if recipe is None:
        return None
    return [
        {**dataclasses.asdict(each), "text": linecache.getline(each.file, each.line).strip()}
        for each in left_to_aten(recipe)
    ]


def _with(config: EngineConfig, **changes: Any) -> EngineConfig:
    compilation = dataclasses.replace(config.compilation_config, **changes)
    return dataclasses.replace(config, compilation_config=compilation)


def _with_padding(buckets: Sequence[BucketReport]) -> list[dict[str, Any]]:
    rows, largest = [], dict[str, int]()
    for bucket in buckets:
        kind, size = bucket.kind, bucket.size
        smallest = largest.get(kind, 0) + 1
        largest[kind] = size
        rows.append({"kind": kind, "size": size, "from": smallest, "most_padding": size - smallest})
    return rows
