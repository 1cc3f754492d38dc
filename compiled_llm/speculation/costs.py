"""What a step costs, in units of the time that it takes to read the weights."""

import math
from typing import TypeVar

import numpy as np

Load = TypeVar("Load", float, np.ndarray)

# The rows at which arithmetic takes as long as reading the weights, until steps have been timed.
_TYPICAL_KNEES = {"cpu": 6.0, "cuda": 64.0}
_KNEE_FACTORS = 2 ** np.linspace(-1.5, 2, 15)
# Attention and sampling, which hide behind nothing, as a share of a row's arithmetic.
_UNHIDDEN = 0.12
# One timing can be far off on a busy machine, so it counts for no more than this error.
_MAX_LOG_ERROR = 0.5
_MEMORY = 0.99
_PULL_TO_TYPICAL = 0.3 * np.abs(np.log(_KNEE_FACTORS))
# A draft model that is given is used, even one that is hardly faster than its target.
_MAX_DRAFT_SHARE = 0.25


def _cost(load: Load) -> Load:
    """Flat while the step waits for memory, and linear from the knee on, where `load` is 1."""
    return (1 + load**3) ** (1 / 3) + _UNHIDDEN * load


class StepCosts:
    """The knee depends on the machine, the weights' type and the context, so it is fitted while running.

    Only steps that follow each other are compared, as a machine's speed drifts.
    """

    def __init__(self, device: str) -> None:
        self.knee = _TYPICAL_KNEES[device]
        # A step of the draft model over one of the target with as many rows.
        self.draft_share = 0.1
        self._knees = self.knee * _KNEE_FACTORS
        self._errors = np.zeros_like(self._knees)
        self._last: tuple[int, float] | None = None

    def of(self, rows: int) -> float:
        return _cost(rows / self.knee)

    def observe(self, rows: int, seconds: float) -> None:
        """Takes in a step of the target in which every row was sampled."""
        last, self._last = self._last, (rows, seconds)
        self._errors *= _MEMORY
        if last is not None and last[0] != rows:
            predicted = _cost(rows / self._knees) / _cost(last[0] / self._knees)
            self._errors += np.minimum(np.abs(np.log(predicted * last[1] / seconds)), _MAX_LOG_ERROR)
        self.knee = float(self._knees[(self._errors + _PULL_TO_TYPICAL).argmin()])

    def observe_draft(self, rows: int, seconds: float) -> None:
        if self._last is not None:
            share = (seconds / self.of(rows)) / (self._last[1] / self.of(self._last[0]))
            # Small moves towards each timing settle on the median.
            moved = self.draft_share * math.exp(math.copysign(0.05, share - self.draft_share))
            self.draft_share = min(moved, _MAX_DRAFT_SHARE)
