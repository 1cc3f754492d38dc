"""Starts what an engine with a `speculative_config` needs."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from compilation.errors import ConfigError
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.speculation.costs import StepCosts
from compiled_llm.speculation.draft_config import gpu_memory, target_and_draft, with_cache
from compiled_llm.speculation.draft_model import ModelDrafter
from compiled_llm.speculation.ngram import NgramDrafter
from compiled_llm.speculation.plan import Drafter
from compiled_llm.speculation.runner import RunnerWithDraft
from compiled_llm.speculation.scheduler import SpeculativeScheduler
from kv.block_manager import BlockManager
from model_executor import platforms
from model_executor.control import Runner

logger = logging.getLogger(__name__)

StartRunner = Callable[[EngineConfig], Runner]


def adapt_config(args: EngineArgs, config: EngineConfig) -> EngineConfig:
    """Turns overlapped steps off, and lets the default buckets reach the rows that drafts add."""
    given, scheduler, compilation = (
        args.explicit_settings(),
        config.scheduler_config,
        config.compilation_config,
    )
    if scheduler.async_scheduling:
        level = logging.WARNING if given.is_explicit("async_scheduling") else logging.INFO
        logger.log(level, "async_scheduling is off: speculative decoding needs each token before it drafts")
        scheduler = dataclasses.replace(scheduler, async_scheduling=False)
    if config.parallel_config.pipeline_parallel_size > 1:
        logger.warning("The stages take turns, as speculative decoding needs each token before it drafts.")
    sizes, rows = compilation.cudagraph_capture_sizes, config.runner_config().max_num_seqs
    chosen = any(map(given.is_explicit, ("cudagraph_capture_sizes", "max_cudagraph_capture_size")))
    if sizes and sizes[-1] < rows and not chosen:
        sizes = sorted({*sizes, *platforms.detect_platform(config.device_config.device).buckets(rows), rows})
        compilation = dataclasses.replace(
            compilation, cudagraph_capture_sizes=sizes, max_cudagraph_capture_size=rows
        )
    return dataclasses.replace(config, scheduler_config=scheduler, compilation_config=compilation)


def start_speculation(
    args: EngineArgs, config: EngineConfig, start_runner: StartRunner
) -> tuple[Runner, Callable[[BlockManager, Stats], Scheduler]]:
    """The engine's runner, and what makes its scheduler."""
    speculative, costs = config.speculative_config, StepCosts(config.device_config.device)
    assert speculative is not None
    runner: Runner
    drafter: Drafter
    if speculative.method == "ngram":
        assert speculative.prompt_lookup_min and speculative.prompt_lookup_max
        runner = start_runner(config)
        drafter = NgramDrafter(speculative.prompt_lookup_min, speculative.prompt_lookup_max)
    else:
        target, draft = target_and_draft(args, config)
        both = _start_both(target, draft, start_runner)
        runner, limits = both, draft.runner_config()
        assert limits.model.max_model_len
        drafter = ModelDrafter(
            both.draft, costs, limits.model.max_model_len, limits.max_num_batched_tokens, runner.vocab_size
        )
    return runner, functools.partial(SpeculativeScheduler, config, drafter, costs)


def _start_both(target: EngineConfig, draft: EngineConfig, start_runner: StartRunner) -> RunnerWithDraft:
    """The draft goes first, since the target's pool takes all the memory that is left."""
    free_before = gpu_memory()[0] if target.device_config.device == "cuda" else None
    logger.info("Starting the draft model %r.", draft.model_config.model)
    with contextlib.ExitStack() as on_failure:
        draft_runner = on_failure.enter_context(contextlib.closing(start_runner(draft)))
        if free_before is not None:
            # Its steps need no allowance: they reuse what the target sets aside for its largest.
            free, total = gpu_memory()
            share = target.cache_config.gpu_memory_utilization - max(free_before - free, 0) / total
            if share <= 0:
                raise ConfigError("the draft model alone takes all that gpu_memory_utilization allows")
            target = with_cache(target, gpu_memory_utilization=share)
        both = RunnerWithDraft(start_runner(target), draft_runner)
        on_failure.pop_all()
    return both
