"""Checks every step, and follows up on a mismatch."""

import logging

import torch

from compilation.config import CompilationMode
from compilation.progress import progress
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.verify.bisection import Bisection, fails_without_graphs, worst_first
from compiled_llm.verify.cases import (
    make_cases,
    make_texts,
    make_whole_cases,
    make_whole_texts,
    with_adapters,
)
from compiled_llm.verify.comparison import Comparison
from compiled_llm.verify.divergence import find_divergence
from compiled_llm.verify.report import VerifyReport
from model_executor.layers.attention import PagedAttention
from model_executor.layers.context import StatefulLayer
from model_executor.runner.runner import ModelRunner

logger = logging.getLogger(__name__)


@torch.inference_mode(False)
@torch.no_grad()
def verify(runner: ModelRunner, config: EngineConfig, args: EngineArgs, bisect: bool) -> VerifyReport:
    for name, layer in runner.model.named_modules():
        if (
            isinstance(layer, StatefulLayer)
            and layer.state.block_size
            and not isinstance(layer, PagedAttention)
        ):
            raise ValueError(f"verify can restore only keys, values and slots, and {name} has other state")
    pooling, sizes = runner.model.spec.pooling, (runner.vocab_size, runner.context.max_model_len)
    is_encoder = pooling is not None and not pooling.encoder.is_causal
    if is_encoder and runner.pools:
        raise ValueError("verify cannot check a model whose layers look both ways in part only")
    texts = make_whole_texts(*sizes) if is_encoder else make_texts(*sizes, runner.pools)
    if config.lora_config.enable_lora:
        texts = with_adapters(texts, config.lora_config.max_loras)
    cases = list((make_whole_cases if is_encoder else make_cases)(config.runner_config(), texts))
    comparison = Comparison(runner, texts)
    steps = [comparison.check(case) for case in progress(cases, "Verifying", "step")]
    failed = worst_first(cases, steps)
    if not failed:
        return VerifyReport(comparison.measure, steps)

    ungraphed = fails_without_graphs(comparison, failed)
    compilation = config.compilation_config
    watch = compilation.mode is not CompilationMode.STOCK_TORCH_COMPILE
    divergence = find_divergence(comparison, ungraphed or failed[0], graphs=ungraphed is None, watch=watch)
    if not bisect:
        return VerifyReport(comparison.measure, steps, divergence)
    bisection = Bisection(comparison, compilation, args, texts)
    try:
        return VerifyReport(comparison.measure, steps, divergence, bisection.find_culprit(cases, failed))
    except ValueError as error:  # such as no memory for a second runner; the table is still of use
        return VerifyReport(comparison.measure, steps, divergence, bisection_error=str(error))
