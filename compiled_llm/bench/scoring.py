"""Scores a text on several engines at once, so that only a few rows of logits exist at a time.

The windows, and the tokens that count in each, are those of llama.cpp's llama-perplexity.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compilation.progress import progress
from compiled_llm.api.llm import CompiledLLM
from compiled_llm.tokenizer import Tokenizer
from kv.block_manager import BlockManager
from model_executor.runner.runner import ModelRunner
from model_executor.step import PromptLogprobsSpec, ScheduledSequence, Step

_ROWS_AT_ONCE = 32


class Score(NamedTuple):
    perplexity: float
    # Both against the first engine.
    mean_kl: float
    top1_agreement: float


def cut_windows(tokenizer: Tokenizer, text: str, size: int) -> list[list[int]]:
    """Whole windows, end to end. A model's start token, if it has one, replaces the first of each."""
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = marked[:1] if marked[:1] != bare[:1] else []
    ids = start + tokenizer.encode(text, add_special_tokens=False)
    return [start + ids[first + len(start) : first + size] for first in range(0, len(ids) - size + 1, size)]


def scored_positions(size: int) -> range:
    """Those whose prediction of the next token counts; the earlier ones have little context."""
    return range(size // 2, size - 1)


def score(engines: Sequence[CompiledLLM], windows: Sequence[list[int]]) -> list[Score]:
    """The engines must be idle, and their caches are overwritten."""
    chunk = min(llm.config.scheduler_config.max_num_batched_tokens or len(windows[0]) for llm in engines)
    totals = torch.zeros(len(engines), 3, dtype=torch.float64)
    with contextlib.ExitStack() as stack:
        runners = _lend_runners(engines, stack, max(map(max, windows)))
        for window in progress(windows, "Scoring", "window"):
            for predictions in zip(*(_predict(runner, window, chunk) for runner in runners), strict=True):
                reference, targets = predictions[0]
                for total, (own, _) in zip(totals, predictions, strict=True):
                    total[0] -= own.gather(1, targets.unsqueeze(1)).sum()
                    total[1] += (reference.exp() * (reference - own)).sum()
                    total[2] += (own.argmax(1) == reference.argmax(1)).sum()
    means = totals / (len(windows) * len(scored_positions(len(windows[0]))))
    return [Score(math.exp(loss), kl, agreement) for loss, kl, agreement in means.tolist()]


def _lend_runners(
    engines: Sequence[CompiledLLM], stack: contextlib.ExitStack, largest_id: int
) -> list[ModelRunner]:
    runners = []
    for llm in engines:
        llm.engine.requests.require_generating()
        llm.reset_prefix_cache()
        runner = stack.enter_context(llm.engine.paused())
        if not isinstance(runner, ModelRunner):
            raise ValueError("scoring needs the model in this process, on one rank")
        runners.append(runner)
    sizes = [runner.vocab_size for runner in runners]
    if len(set(sizes)) > 1:
        raise ValueError(f"the models' vocabularies differ: they have {' and '.join(map(str, sizes))} tokens")
    if largest_id >= sizes[0]:
        raise ValueError(f"the text has the token {largest_id}, but the model has only {sizes[0]} tokens")
    return runners


def _predict(runner: ModelRunner, window: list[int], chunk: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Log-probabilities at the scored positions, a few at a time, and the tokens that really follow."""
    scored = scored_positions(len(window))
    if any(scored.stop > pool.most_tokens for pool in runner.pools):
        raise ValueError(f"the KV cache cannot hold a window of {len(window)} tokens")
    blocks, end = BlockManager(runner.pools), 0
    blocks.admit(0, window[: scored.stop], 0, None)
    while (start := end) < scored.stop:
        blocks.confirm(0, window, start)
        end = blocks.grow_towards(0, min(start + chunk, scored.stop))
        first = min(max(start, scored.start), end)
        wanted = PromptLogprobsSpec(first - start, window[first + 1 : end + 1], 0) if first < end else None
        item = ScheduledSequence(0, start, window[start:end], blocks.block_tables(0), False)
        item.prompt_logprobs, item.slots, step = wanted, blocks.slots(0, start, end), Step([item])
        logits_of = runner.forward(step, runner.bucket_for(step))
        for low in range(first, end, _ROWS_AT_ONCE):
            high = min(low + _ROWS_AT_ONCE, end)
            logits = logits_of(list(range(low - start, high - start)))
            yield logits.cpu().double().log_softmax(1), torch.tensor(window[low + 1 : high + 1])
