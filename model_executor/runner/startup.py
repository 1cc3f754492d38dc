"""Builds a runner's parts: loads and compiles the model, sizes its state, and captures its graphs."""

import contextlib
import dataclasses
import logging
from typing import TYPE_CHECKING

import torch

from compilation.cache.store import CompileCache
from compilation.collector import collector_paused
from compilation.compiler import Compiler
from compilation.graphs.dispatcher import Bucket, GraphDispatcher
from compilation.report import CompileReport
from kv.layout import StateLayout
from kv.sizing import size_pools
from kv.specs import PoolSize
from kv.tensors import allocate_state
from model_executor.config import RunnerConfig
from model_executor.layers.context import state_layout
from model_executor.loader.build import LoadingModel, loading_model
from model_executor.loader.update import WeightUpdater
from model_executor.lora.slots import AdapterSlots
from model_executor.models.base import CausalLM
from model_executor.runner.compiled_model import MIN_BLOCKS, compile_model
from model_executor.runner.graphs import Graphs
from model_executor.runner.heads import Head, PassingHead, SamplingHead
from model_executor.runner.inputs import InputBuffers
from model_executor.runner.memory import GpuBudget, host_budget
from model_executor.runner.profiler import Profiler
from model_executor.runner.runner import ModelRunner
from model_executor.runner.signature import FlatModel, Signature, received_input
from model_executor.runner.sleep import memory_of
from model_executor.runner.threads import limit_threads
from model_executor.sampling.sampler import Sampler
from model_executor.step import SamplingSpec, ScheduledSequence, Step
from model_executor.transfer.startup import build_mover, opening_tiers
from model_executor.transfer.tier import Tier

if TYPE_CHECKING:
    from model_executor.runner.images import ImageFeed

logger = logging.getLogger(__name__)


def build_runner(config: RunnerConfig) -> ModelRunner:
    # With its index, since the current device is per thread.
    on_gpu, report = config.device.device == "cuda", CompileReport()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    try:
        # Buffers made in a caller's inference mode could not be written outside it.
        # Start-up makes millions of lasting objects, which the collector would walk again and again.
        with torch.inference_mode(False), torch.no_grad(), collector_paused(), opening_tiers(config) as tiers:
            runner = _build(config, device, report, tiers)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "The GPU ran out of memory at start-up. Lower gpu_memory_utilization, kv_cache_memory_bytes "
            f"or max_num_batched_tokens, or use a smaller model. Torch says: {error}"
        ) from error
    logger.debug("The runner started in %s.", report.describe_startup())
    return runner


def _build(
    config: RunnerConfig, device: torch.device, report: CompileReport, tiers: list[Tier]
) -> ModelRunner:
    gpu_budget = GpuBudget(config.cache.gpu_memory_utilization) if device.type == "cuda" else None
    if device.type == "cpu":
        limit_threads()
    cache = CompileCache(config.compilation)
    with contextlib.ExitStack() as stack:
        with report.timing("model"):
            loading = stack.enter_context(loading_model(config, device, cache))
            model, context = loading.model, loading.context
            adapters = None
            if config.lora.enable_lora:
                # Adapters add parameters to layers, which the loader must not be walking.
                loading.weights.result()
                adapters = AdapterSlots(model, context, config, cache)
        if context.ops.backend == "triton":
            from model_executor.runner.gpu_kernels import choose_kernels  # which imports Triton

            with report.timing("kernels"):
                choose_kernels(loading, config, cache)
        layout = state_layout(model)
        samples = config.shard.is_last_stage and not model.spec.pooling
        fused_rows = config.max_num_seqs if context.ops.backend == "triton" and samples else 0
        sampler = Sampler(
            model.spec.vocab_size, device, config.model.seed, config.model.logprobs_mode, fused_rows
        )
        head = _make_head(model, config, sampler, device)
        graphs = _compile(loading, layout, head, config, Compiler(config.compilation, cache, report), report)
        images = None
        if context.images is not None:
            from model_executor.runner.images import image_feed

            images = image_feed(loading, graphs, config, cache)
        with report.timing("kernels"):
            loading.wait(weights=False)
        with report.timing("weights"):
            report.weights_cache_hit = loading.caching.result()
        with report.timing("allocate cache"):
            if gpu_budget:
                budget = profile_memory(gpu_budget, graphs, head, layout, config, images)
            else:
                budget = host_budget(loading.context)
            pools = _size_pools(layout, budget, context.max_model_len, config)
            graphs.state = _allocate(layout, pools, device)
        if graphs.dispatcher.buckets:
            with report.timing("capture"):
                graphs.capture()
    weights, memory = (
        WeightUpdater(model, context, config),
        memory_of(context, [*model.parameters()], [*graphs.state, *sampler.gpu_state]),
    )
    mover = build_mover(tiers, model, context, config, layout, graphs.state, pools) if tiers else None
    return ModelRunner(
        model,
        context,
        pools,
        graphs,
        head,
        weights,
        memory,
        adapters,
        Profiler(device),
        config.async_scheduling,
        images,
        mover=mover,
    )


def _make_head(model: CausalLM, config: RunnerConfig, sampler: Sampler, device: torch.device) -> Head:
    if not config.shard.is_last_stage:
        return PassingHead()
    if model.spec.pooling is None:
        return SamplingHead(model, config, sampler)
    from model_executor.runner.pooling_head import PoolingHead  # A built-in family needs nothing of recipes.

    return PoolingHead(model, config, device)


def _compile(
    loading: LoadingModel,
    layout: StateLayout,
    head: Head,
    config: RunnerConfig,
    compiler: Compiler,
    report: CompileReport,
) -> Graphs:
    """The result has no state yet, and no graph."""
    device, received = loading.context.device, received_input(loading.model, loading.context.activation_dtype)
    signature = Signature(layout, loading.context.max_model_len, received)
    dispatcher = GraphDispatcher(config.compilation, config.max_num_seqs, report)
    rows_of_seqs = max([config.max_num_seqs, *dispatcher.decode_sizes])
    inputs = InputBuffers(signature, config.max_num_batched_tokens, config.max_num_seqs, rows_of_seqs, device)
    flat = FlatModel(loading.model, signature, torch.from_numpy(inputs.needed_rows))
    forward = compile_model(compiler, loading, flat, config)
    return Graphs(forward, head.end_decode, dispatcher, inputs, [], device, report)


def _size_pools(layout: StateLayout, budget: int, max_model_len: int, config: RunnerConfig) -> list[PoolSize]:
    options = config.cache
    asked = (options.kv_cache_memory_bytes, options.num_gpu_blocks_override)
    return size_pools(layout, budget, config.max_num_seqs, max_model_len, *asked)


def _allocate(layout: StateLayout, pools: list[PoolSize], device: torch.device) -> list[torch.Tensor]:
    roomy = [pool._replace(num_blocks=max(pool.num_blocks, MIN_BLOCKS)) for pool in pools]
    return allocate_state(layout, roomy, device)


def profile_memory(
    budget: GpuBudget,
    graphs: Graphs,
    head: Head,
    layout: StateLayout,
    config: RunnerConfig,
    images: "ImageFeed | None" = None,
) -> int:
    """Also launches every variant of every kernel once, so that none is compiled after start-up."""
    graphs = dataclasses.replace(graphs, state=_allocate(layout, layout.pools(1), graphs.device))
    most_tokens, most_seqs, buckets = (
        config.max_num_batched_tokens,
        config.max_num_seqs,
        graphs.dispatcher.buckets,
    )

    def run(bucket: Bucket) -> torch.Tensor:
        return graphs.forward(*graphs.padding_step(bucket))

    def largest_step() -> None:
        if images and images.encoder:
            images.encoder.encode_largest()
        hidden = run(Bucket("piecewise", most_tokens))
        hardest = SamplingSpec(temperature=1.0, top_k=2, top_p=0.5, seed=0, num_logprobs=1)
        step = Step([ScheduledSequence(n, 0, [0], [], True, hardest) for n in range(most_seqs)])
        head.run(step, lambda rows: head.project(hidden[rows[0] : rows[-1] + 1]).zero_())

    def largest_graph() -> None:
        head.project(run(Bucket("piecewise", buckets[0].size))[:most_seqs])

    ends = [*config.compilation.static_sizes(), *(config.compilation.compile_ranges_endpoints or ())]
    for size in sorted({min(end, most_tokens) for end in (1, 2, most_tokens, *ends)}):
        run(Bucket("piecewise", size))
    for size in sorted({1, most_seqs}):
        run(Bucket("full_decode", size))
    free = budget.measure(largest_step, largest_graph if buckets else None, len(buckets) * len(layout.places))
    return free - (images.encoder.cache_bytes if images and images.encoder else 0)
