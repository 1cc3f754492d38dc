"""What the scheduler hands the runner each step, and what comes back. Plain data, with no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kv.specs import StateSlots

# In a result, these stand in place of a token. The model's logits held NaN or +inf, or were all -inf:
NOT_FINITE = -1
# They were sound until the sequence's own masks and penalties were applied:
RULED_OUT = -2


@dataclass(frozen=True, slots=True)
class Penalties:
    repetition: float
    frequency: float
    presence: float
    # The sequence so far. Repetition counts all of it, the other two only what follows the prompt.
    # It may be the sequence's own list, which grows between steps, and lacks a token that is in flight.
    token_ids: list[int]
    num_prompt_tokens: int
    # So many of the last tokens are guesses, which a later step may take back.
    num_drafted: int = 0


@dataclass(frozen=True, slots=True)
class SamplingSpec:
    """All that decides a sequence's next token, so that a sampler need keep nothing between steps."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    # How many of the likeliest tokens to report beside the sampled one. None reports nothing.
    num_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    banned_token_ids: list[int] | None = None
    penalties: Penalties | None = None
    # A bit for each token, lowest first, set if the sequence's grammar allows it.
    token_mask: bytes | None = None
    # For a pooling model, which samples nothing: the position of the first token that counts.
    first_pooled: int = 0

    @property
    def adjusts_logits(self) -> bool:
        return bool(
            self.logit_bias
            or self.penalties
            or self.allowed_token_ids
            or self.banned_token_ids
            or self.token_mask
        )

    def permits(self, token_id: int) -> bool:
        """False for a token that is ruled out whatever the logits."""
        return (
            (not self.allowed_token_ids or token_id in self.allowed_token_ids)
            and token_id not in (self.banned_token_ids or ())
            and (not self.token_mask or bool(self.token_mask[token_id // 8] >> token_id % 8 & 1))
        )


@dataclass(frozen=True, slots=True)
class PromptLogprobsSpec:
    """Prompt tokens to score. `token_ids[i]` is predicted by the sequence's new token `offset + i`."""

    offset: int
    token_ids: list[int]
    num_logprobs: int


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter. Equal ones have equal weights."""

    path: str
    checksum: str


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """An image, or a part of one, that the vision tower encodes by itself."""

    digest: bytes
    # NumPy arrays: uint8 [patches, channels, values], and what the model takes for each [channel, byte].
    # Patches that merge into one token are neighbours.
    pixels: Any
    levels: Any
    # The rows and columns of patches.
    grid: tuple[int, int]
    num_tokens: int
    # How far it advances the positions of RoPE.
    num_positions: int


class PlacedTile(NamedTuple):
    # The position of its first token.
    start: int
    # Tiles with equal keys may share their results.
    key: bytes
    tile: Tile

    @property
    def end(self) -> int:
        return self.start + self.tile.num_tokens


@dataclass(slots=True)
class ScheduledSequence:
    sequence_id: int
    # The position of the first new token. Everything before it is in the cache.
    start: int
    # None stands for the one token that the previous step sampled for this sequence, still on the device.
    token_ids: list[int] | None
    # The sequence's blocks in each of the runner's pools of blocks. A table is never changed, only replaced.
    block_tables: Sequence[Sequence[int]]
    # False for a chunk that stops short of the sequence's last token.
    samples: bool
    sampling: SamplingSpec = SamplingSpec()
    prompt_logprobs: PromptLogprobsSpec | None = None
    adapter: Adapter | None = None
    # For a model with recurrent layers.
    slots: StateSlots | None = None
    # Those that have any of the new tokens, and what the tiles before them add to a position for RoPE.
    tiles: Sequence[PlacedTile] = ()
    rope_shift: int = 0

    @property
    def num_tokens(self) -> int:
        return 1 if self.token_ids is None else len(self.token_ids)


def count_kept(table: Sequence[int], before: Sequence[int]) -> int:
    """How many blocks need not be sent again: all that a table had if it has only grown, or else none."""
    return len(before) if table[: len(before)] == before else 0


class Sequel(NamedTuple):
    """Says that a step only takes each sequence of another on to its token in flight. It is just a hint."""

    # The list of that step itself. The sequences keep their order, their sampling specs and their adapters.
    before: list[ScheduledSequence]
    # The rows whose token begins a block. Only their tables can differ, and only by having grown.
    new_blocks: list[int]


@dataclass(slots=True)
class Step:
    """The new tokens of all sequences, in this order, are the rows of one forward pass.

    A sequence with a draft appears once more for each drafted token, which attends to the rows before it.
    """

    sequences: list[ScheduledSequence]
    # Whether sampling waits for the command `SampleLate`, which must come before the next step.
    samples_late: bool = False
    sequel: Sequel | None = field(default=None, compare=False)


@dataclass(slots=True)
class TokenLogprobs:
    """The score of the token at one position, and of the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class StepResult:
    # For each sequence of the step, in order: zero or more new tokens, or NOT_FINITE or RULED_OUT alone.
    token_ids: list[list[int]]
    # By sequence id, for those that asked: an entry for each new token, and for each scored prompt token.
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    # By sequence id, the vector of each text that a pooling model has completed.
    pooled: dict[int, Any] = field(default_factory=dict)
