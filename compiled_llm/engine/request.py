"""A prompt and its `n` completions."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from compiled_llm.engine.adapters import HeldAdapter
from compiled_llm.engine.completion import Completion, logprob_table
from compiled_llm.requests.outputs import Logprob, RequestMetrics, RequestOutput
from compiled_llm.tokenizer import Tokenizer
from model_executor.step import TokenLogprobs


@dataclass(eq=False, slots=True)
class Request:
    request_id: str
    prompt_index: int
    prompt: str | None
    prompt_token_ids: list[int]
    completions: list[Completion]
    # None if the request wants no text.
    tokenizer: Tokenizer | None
    adapter: HeldAdapter | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] = field(default_factory=lambda: [None])
    metrics: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.monotonic()))
    # A pooling model's result, as a NumPy array.
    pooled: Any = None

    def add_prompt_logprobs(self, entries: Iterable[TokenLogprobs]) -> None:
        self.prompt_logprobs += (logprob_table(entry, self.tokenizer) for entry in entries)

    def take_output(self, completions: list[Completion]) -> RequestOutput:
        """What is new in the given completions."""
        first = self.completions[0].sequence
        return RequestOutput(
            request_id=self.request_id,
            prompt_index=self.prompt_index,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=None if first.num_prompt_logprobs is None else self.prompt_logprobs,
            outputs=[completion.take_output() for completion in completions],
            finished=self.metrics.finished_time is not None,
            metrics=self.metrics,
            num_cached_tokens=first.num_cached_tokens,
            lora_request=self.adapter.request if self.adapter else None,
        )
