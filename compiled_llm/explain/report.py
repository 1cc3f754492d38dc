"""Compiles with a dump, measures two steps, and gathers it all as plain data."""

import dataclasses
import json
import linecache
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from compilation.dump import Dump
from compilation.report import BucketReport
from compilation.stages import RECORD
from compiled_llm.config.engine import EngineConfig
from compiled_llm.executor import start_runner
from compiled_llm.explain import machine
from compiled_llm.explain.ordinary_start import time_ordinary_start
from compiled_llm.explain.privacy import without_folders
from compiled_llm.explain.profile import example_steps, time_step
from compiled_llm.explain.timings import summarize_rounds
from model_executor.checkpoint import Checkpoint
from model_executor.control import GetCompileReport
from model_executor.models.recipe.leftovers import left_to_aten
from model_executor.models.selection import find_spec
from model_executor.runner.runner import ModelRunner


def build_report(config: EngineConfig, folder: str) -> dict[str, Any]:
    device = config.device_config.device
    with closing(start_runner(_dumping_to(config, folder))) as runner:
        assert isinstance(runner, ModelRunner), "explain runs in one process"
        compiled, steps = runner.control(GetCompileReport()), example_steps(config, runner)
        timed = {}
        for name, step in steps.items():
            load = machine.OtherLoad(device)
            timed[name] = time_step(runner, step, device), load.cores_taken()
        # A launch list may be recorded only when a step first needs it.
        compiled.unrecorded_ops = runner.control(GetCompileReport()).unrecorded_ops
        left_out = _left_out(config, runner)
    limits = machine.describe(device, like_kernels=True)
    rates = limits["read_gb_per_second"], limits["matmul_gflop_per_second"]
    profile = {
        name: {
            "tokens": step.sequences[0].num_tokens,
            "context": step.sequences[0].start,
            **summarize_rounds(*timed[name], *rates),
        }
        for name, step in steps.items()
    }
    files = Dump(folder).files()
    records = [path for path in files if f"_{RECORD}" in path.stem and path.suffix == ".json"]
    report = {
        "model": config.model_config.model,
        **dataclasses.asdict(compiled),
        "buckets": _with_padding(compiled.buckets),
        "left_out": left_out,
        "left_to_aten": _left_to_aten(config),
        "ordinary_start": time_ordinary_start(_dumping_to(config, None)),
        "machine": limits,
        "profile": profile,
        "config": config.to_dict(),
        "files": [path.name for path in files],
        # Only mode 3 has passes and pieces.
        **(json.loads(records[0].read_bytes()) if records else {"stages": [], "code": [], "excerpts": {}}),
    }
    return without_folders(report)


def _left_out(config: EngineConfig, runner: ModelRunner) -> list[str]:
    """What an engine with this config does, and the report does not show."""
    remarks = {
        "The vision tower is left out, apart from its start-up time and its matches.": runner.images,
        "Speculation is left out: this is the target model alone.": config.speculative_config,
        "The steps that are timed use no LoRA adapter.": runner.adapters,
    }
    return [remark for remark, part in remarks.items() if part is not None]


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


def _dumping_to(config: EngineConfig, folder: str | None) -> EngineConfig:
    compilation = dataclasses.replace(config.compilation_config, debug_dump_path=folder)
    return dataclasses.replace(config, compilation_config=compilation)


def _with_padding(buckets: Sequence[BucketReport]) -> list[dict[str, Any]]:
    rows, largest = [], dict[str, int]()
    for bucket in buckets:
        kind, size = bucket.kind, bucket.size
        smallest = largest.get(kind, 0) + 1
        largest[kind] = size
        rows.append({"kind": kind, "size": size, "from": smallest, "most_padding": size - smallest})
    return rows
