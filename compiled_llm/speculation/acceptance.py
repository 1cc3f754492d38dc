"""How often guesses of each kind have been right of late."""

from collections.abc import Sequence

_MEMORY = 0.97
# The prior counts as this many guesses.
_PRIOR_WEIGHT = 4.0


class Acceptance:
    """A sequence's own record starts from the engine's, and the engine's from fixed chances."""

    def __init__(self, prior: "Acceptance | Sequence[float]") -> None:
        self._prior = prior
        self._hits: dict[int, float] = {}
        self._trials: dict[int, float] = {}

    def chance(self, kind: int) -> float:
        prior = self._prior.chance(kind) if isinstance(self._prior, Acceptance) else self._prior[kind]
        return (self._hits.get(kind, 0) + _PRIOR_WEIGHT * prior) / (self._trials.get(kind, 0) + _PRIOR_WEIGHT)

    def record(self, kind: int, hit: bool) -> None:
        self._hits[kind] = _MEMORY * self._hits.get(kind, 0) + hit
        self._trials[kind] = _MEMORY * self._trials.get(kind, 0) + 1
        if isinstance(self._prior, Acceptance):
            self._prior.record(kind, hit)

    def fade(self, kind: int) -> None:
        """Forgets a little, so that a kind that was given up on is tried again in time."""
        for counts in (self._hits, self._trials):
            counts[kind] = 0.995 * counts.get(kind, 0)
        if isinstance(self._prior, Acceptance):
            self._prior.fade(kind)
