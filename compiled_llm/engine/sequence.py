"""One growing list of tokens, and the rules that it grows by."""

import copy
import dataclasses
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from compiled_llm.engine.image_spans import ImageSpans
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


@dataclass(eq=False, slots=True)
class Call:
    """Stands for the requests that one caller made together."""

    # Set when an exception in the middle of a step has cost one of them its output.
    is_lost: bool = False


class Status(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclass(eq=False, slots=True, weakref_slot=True)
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
    images: ImageSpans | None = None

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
    # Whether the engine will hold a step's sampling back for it, as `late_sampling` describes.
    may_sample_late: bool = False
    # In a fork, the tokens that the real sequence has.
    _num_real_tokens: int | None = None
    # That of the prompt and `max_tokens` together.
    _max_length: int = field(init=False)
    # The rules' own spec with the penalties. It stays the same object, which spares the sampler work.
    _sampling: SamplingSpec = field(init=False)

    def __post_init__(self) -> None:
        self.num_prompt_tokens, self._sampling = len(self.token_ids), self.rules.sampling
        self._max_length = self.num_prompt_tokens + self.rules.max_tokens
        if self.rules.penalties:
            penalties = Penalties(*self.rules.penalties, self.token_ids, self.num_prompt_tokens)
            self._sampling = dataclasses.replace(self._sampling, penalties=penalties)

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
        return self._max_length - len(self.token_ids)

    @property
    def reads_last_token(self) -> bool:
        """Whether the host must know a token before it can say how to sample the next."""
        words = self.rules.bad_words
        return self.grammar is not None or (bool(words) and any(len(word) > 1 for word in words))

    @property
    def awaits_token(self) -> bool:
        """Whether nothing can be scheduled until the token in flight has arrived."""
        return self.num_in_flight > 0 and (
            len(self.token_ids) + self.num_in_flight >= self._max_length
            or (not self.may_sample_late and self.reads_last_token)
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

    def goes_on_unchanged(self) -> bool:
        """Whether its next step is for the token in flight, with all else as in its last step."""
        rules = self.rules
        return (
            self.num_in_flight == 1
            and len(self.token_ids) + 1 < self._max_length
            and not (rules.bad_words or rules.min_tokens or self.grammar or self.images)
        )

    def append(self, token_id: int) -> None:
        """Adds an output token, and sets `finish_reason` if it is the last."""
        self.token_ids.append(token_id)
        if self.grammar is not None and self.grammar.has_failed:
            self.finish_reason, self.stop_reason = "error", GRAMMAR_FAILED
        elif token_id in self.rules.eos_token_ids:
            self.finish_reason = "stop"
        elif token_id in self.rules.stop_token_ids:
            self.finish_reason, self.stop_reason = "stop", token_id
        elif len(self.token_ids) >= self._max_length:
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
        fork._num_real_tokens = len(self.token_ids)
        fork.grammar = self.grammar and self.grammar.copy()
        return fork

    def next_sampling(self) -> SamplingSpec:
        """Incomplete while a token that the rules read is in flight."""
        rules, sampling = self.rules, self._sampling
        if self._num_real_tokens is not None and sampling.penalties:
            num_drafted = len(self.token_ids) - self._num_real_tokens
            penalties = dataclasses.replace(
                sampling.penalties, token_ids=self.token_ids[:], num_drafted=num_drafted
            )
            sampling = dataclasses.replace(sampling, penalties=penalties)
        if not (rules.bad_words or rules.min_tokens or self.grammar):
            return sampling
        if self.num_in_flight and self.reads_last_token:
            return sampling
        last = self.token_ids[-1]
        possible = (word for word in rules.bad_words if len(word) == 1 or word[-2] == last)
        banned = [word[-1] for word in possible if self._output_ends_with(word[:-1])]
        if self.length - self.num_prompt_tokens < rules.min_tokens:
            banned += rules.eos_token_ids | rules.stop_token_ids
        mask = None if self.grammar is None else self.grammar.mask
        if not banned and mask is None:
            return sampling
        return dataclasses.replace(sampling, banned_token_ids=banned, token_mask=mask)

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
