"""What the scheduler hands the runner each step, and what comes back. Plain data, with no torch."""

from dataclasses import dataclass


@dataclass(slots=True)
class ScheduledSequence:
    sequence_id: int
    # The position of the first new token. Everything before it is in the cache.
    start: int
    # None stands for the one token that the previous step sampled for this sequence, still on the device.
    token_ids: list[int] | None
    block_ids: list[int]
    # False for a chunk that stops short of the sequence's last token.
    samples: bool

    @property
    def num_tokens(self) -> int:
        return 1 if self.token_ids is None else len(self.token_ids)


@dataclass(slots=True)
class Step:
    """The new tokens of all sequences, in this order, are the rows of one forward pass."""

    sequences: list[ScheduledSequence]


@dataclass(slots=True)
class StepResult:
    # For each sequence of the step, in order: zero or more new tokens.
    token_ids: list[list[int]]
