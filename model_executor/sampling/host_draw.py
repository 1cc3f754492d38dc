"""Draws a token on the CPU, where a loop that depends on the data is free and a pass over a row is not."""

import numpy as np

from model_executor.step import SamplingSpec

# A cumulative sum is serial and slow, so a draw first picks a group of tokens, then a token within it.
_GROUP_SIZE = 256


def draw_on_host(logits: np.ndarray, spec: SamplingSpec, rng: np.random.Generator) -> int:
    """A token from one row of logits, after temperature, min-p, top-k and top-p, in that order."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        # Overflowed logits define no distribution, and the loop below would not end.
        return best
    weights = logits - logits[best]
    weights *= 1 / spec.temperature
    np.exp(weights, out=weights)
    floor = spec.min_p
    if spec.top_k:
        floor = max(floor, np.partition(weights, -spec.top_k)[-spec.top_k])
    if floor:
        weights *= weights >= floor

    cumulative = _cumulative_by_group(weights)
    nucleus_mass = spec.top_p * cumulative[-1]
    while True:
        token_id = _draw(weights, cumulative, rng)
        if spec.top_p == 1:
            return token_id
        # Top-p by rejection. A token is in the nucleus if the likelier ones do not fill it. If they do, the
        # whole nucleus is among them, so the next draw needs only those: about 1 - ln(top_p) rounds in all.
        weights *= weights > weights[token_id]
        cumulative = _cumulative_by_group(weights)
        if cumulative[-1] < nucleus_mass:
            return token_id


def _cumulative_by_group(weights: np.ndarray) -> np.ndarray:
    return np.add.reduceat(weights, np.arange(0, len(weights), _GROUP_SIZE)).cumsum(dtype=np.float64)


def _draw(weights: np.ndarray, cumulative: np.ndarray, rng: np.random.Generator) -> int:
    first = _pick(cumulative, rng) * _GROUP_SIZE
    return first + _pick(weights[first : first + _GROUP_SIZE].cumsum(dtype=np.float64), rng)


def _pick(cumulative: np.ndarray, rng: np.random.Generator) -> int:
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))
