"""One growing list of tokens, and the rules that it grows by."""

import copy
import dataclasses
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from compiled_llm.requests.outputs import GRAMMAR_FAILED, FinishReason
from model_executor.step import Adapter, Penalties, PromptLogprobsSpec, SamplingSpec

if TYPE_CHECKING:
    from compiled_llm.engine.grammar import Grammar


@dataclass(frozen=True, slots=True)
class TokenRules:
    """A request's sampling parameters in terms of token ids, checked against the model."""

    max_tokens: int
    # The part of the sampler's instructions that is the same at every step.
    sampling: SamplingSpec = field(default_factory=SamplingSpec)
    min_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    bad_words: tuple[list[int], ...] = ()
    # Repetition, frequency and presence. None if all are neutral.
    penalties: tuple[float, float, float] | None = None

    @property
    def reads_last_token(self) -> bool:
        """Whether the host must know a token before it can say how to sample the next."""
        return self.penalties is not None or any(len(word) > 1 for word in self.bad_words)


@dataclass(eq=False, slots=True)
class Call:
    """Stands for the requests that one caller made together."""

    # Set when an exception in the middle of a step has cost one of them its output.
    is_lost: bool = False


class Status(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclass(eq=False, slots=True)
class Sequence:
    # Ids rise in order of arrival.
    sequence_id: int
    # The prompt, then the output that has reached the host.
    token_ids: list[int]
    rules: TokenRules
    priority: int = 0
    # Sequences with equal salts share blocks. None shares nothing.
    salt: bytes | None = b""
    num_prompt_logprobs: int | None = None
    # Siblings that stay out of the queue until this sequence has computed the prompt for them.
    followers: list["Sequence"] = field(default_factory=list)
    grammar: "Grammar | None" = None
    adapter: Adapter | None = None
    call: Call | None = None

    status: Status = Status.WAITING
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    num_prompt_tokens: int = field(init=False)
    # Tokens whose keys and values are in the cache, or will be once the submitted steps have run.
    num_scheduled: int = 0
    # Tokens that submitted steps sample, and that have not reached the host.
    num_in_flight: int = 0
    # Prompt tokens that submitted steps score, from the second on.
    num_scored: int = 0
    # Both from the first admission.
    num_cached_tokens: int = 0
    first_scheduled_time: float | None = None

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    def __lt__(self, other: "Sequence") -> bool:
        """The more important sequence comes first."""
        return (self.priority, self.sequence_id) < (other.priority, other.sequence_id)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_in_flight

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_tokens_left(self) -> int:
        return self.rules.max_tokens - self.num_output_tokens

    @property
    def awaits_token(self) -> bool:
        """Whether nothing can be scheduled until the token in flight has arrived."""
        return self.num_in_flight > 0 and (
            self.length - self.num_prompt_tokens >= self.rules.max_tokens
            or self.rules.reads_last_token
            or self.grammar is not None
        )

    @property
    def awaits_mask(self) -> bool:
        """Whether the grammar is still working out which tokens may come next."""
        return self.grammar is not None and not self.grammar.is_ready()

    @property
    def max_cached_tokens(self) -> int:
        """A cached token yields no logits. The last token must, and so must those that score the prompt."""
        if self.num_prompt_logprobs is not None and self.num_scored < self.num_prompt_tokens - 1:
            return self.num_scored
        return len(self.token_ids) - 1

    def append(self, token_id: int) -> None:
        """Adds an output token, and sets `finish_reason` if it is the last."""
        self.token_ids.append(token_id)
        if self.grammar is not None and self.grammar.has_failed:
            self.finish_reason, self.stop_reason = "error", GRAMMAR_FAILED
        elif token_id in self.rules.eos_token_ids:
            self.finish_reason = "stop"
        elif token_id in self.rules.stop_token_ids:
            self.finish_reason, self.stop_reason = "stop", token_id
        elif self.num_output_tokens >= self.rules.max_tokens:
            self.finish_reason = "length"
        elif self.grammar is not None:
            self.grammar.advance(token_id)

    def rewind(self, num_scored: int) -> None:
        """Forgets the steps whose results never came."""
        self.status, self.followers = Status.WAITING, []
        self.num_in_flight, self.num_scored = 0, num_scored

    def fork(self) -> "Sequence":
        """A copy to try tokens on, with none in flight."""
        fork = copy.copy(self)
        fork.token_ids, fork.num_in_flight = self.token_ids[:], 0
        fork.grammar = self.grammar and self.grammar.copy()
        return fork

    def next_sampling(self) -> SamplingSpec:
        rules = self.rules
        if not (rules.bad_words or rules.min_tokens or rules.penalties or self.grammar):
            return rules.sampling
        last = self.token_ids[-1]
        possible = (word for word in rules.bad_words if len(word) == 1 or word[-2] == last)
        banned = [word[-1] for word in possible if self._output_ends_with(word[:-1])]
        if self.length - self.num_prompt_tokens < rules.min_tokens:
            banned += rules.eos_token_ids | rules.stop_token_ids
        mask = None if self.grammar is None else self.grammar.mask
        if not banned and rules.penalties is None and mask is None:
            return rules.sampling
        penalties = rules.penalties and Penalties(*rules.penalties, self.token_ids[:], self.num_prompt_tokens)
        return dataclasses.replace(
            rules.sampling, banned_token_ids=banned, penalties=penalties, token_mask=mask
        )

    def take_prompt_logprobs(self, start: int, end: int) -> PromptLogprobsSpec | None:
        """The unscored prompt tokens that positions `start` to `end` predict, which then count as scored."""
        first, last = self.num_scored, min(end, self.num_prompt_tokens - 1)
        if self.num_prompt_logprobs is None or first >= last:
            return None
        self.num_scored = last
        return PromptLogprobsSpec(
            first - start, self.token_ids[first + 1 : last + 1], self.num_prompt_logprobs
        )

    def _output_ends_with(self, tail: list[int]) -> bool:
        return not tail or (len(tail) <= self.num_output_tokens and self.token_ids[-len(tail) :] == tail)
