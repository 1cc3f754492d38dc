"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

from compiled_llm.requests.lora_request import LoRARequest

FinishReason = Literal["stop", "length", "abort", "error"]

# The `stop_reason` of an output that ends in "error". The first is the model's fault, the rest the request's.
LOGITS_NOT_FINITE = "the model's logits are not finite"
NO_TOKEN_LEFT = "the request's penalties and masks overflow the logits, or leave no token to choose"
GRAMMAR_FAILED = "the grammar is too complex to follow any further"


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` outputs. In a stream, text, token_ids and logprobs hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    # The stop string or stop token id that ended it, or what the error was. None for end-of-sequence.
    stop_reason: str | int | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """Readings of `time.monotonic()`. None for what has not happened."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    # Where the prompt stood among those of its call.
    prompt_index: int
    prompt: str | None
    prompt_token_ids: list[int]
    # The first entry is None: nothing predicts the first token.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    lora_request: LoRARequest | None = None
