"""Draws tokens with a fixed series of tensor ops, so that the host never waits for the device.

Probability mass is summed in integers. That is exact in any order, so a row's token depends neither on the
batch nor on the order of the device's atomic adds.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_executor.sampling.transfer import upload
from model_executor.step import SamplingSpec

# The likeliest token's mass. Sums fit int64 for vocabularies of up to 2**22.
_FULL_MASS = 2.0**40
# Floats in [0, 1] order as their bit patterns do, and those have 30 bits: three digits of ten.
_DIGIT_SHIFTS = (20, 10, 0)
_RADIX = 1 << 10


def draw_on_device(logits: Tensor, specs: Sequence[SamplingSpec], uniforms: Sequence[float]) -> Tensor:
    """A token for each row, by inverting its distribution at the row's number from [0, 1)."""
    weights = _weights(_divide_by_temperature(logits, specs))
    cumulative = (_mass(weights) * _survivors(weights, specs)).cumsum(dim=1)
    total = cumulative[:, -1:]
    target = (total * _column(uniforms, np.float64, logits.device)).long().minimum(total - 1)
    # The clamp keeps the id valid even if the logits overflowed.
    return torch.searchsorted(cumulative, target, right=True).squeeze(1).clamp_(max=logits.shape[1] - 1)


def processed_logits(logits: Tensor, specs: Sequence[SamplingSpec]) -> Tensor:
    """The logits of the distribution that is drawn from. Greedy rows stay as they are."""
    scaled = _divide_by_temperature(logits, specs)
    return scaled.masked_fill_(~_survivors(_weights(scaled), specs), -torch.inf)


def _divide_by_temperature(logits: Tensor, specs: Sequence[SamplingSpec]) -> Tensor:
    return logits / _column([spec.temperature or 1.0 for spec in specs], np.float32, logits.device)


def _weights(logits: Tensor) -> Tensor:
    return (logits - logits.amax(dim=1, keepdim=True)).exp_()


def _mass(weights: Tensor) -> Tensor:
    return (weights * _FULL_MASS).long()


def _survivors(weights: Tensor, specs: Sequence[SamplingSpec]) -> Tensor:
    """Which tokens pass min-p, then top-k, then top-p. Tokens that tie at a cut all pass."""
    device, vocab_size = weights.device, weights.shape[1]
    kept = weights >= _column([spec.min_p for spec in specs], np.float32, device)
    if any(spec.top_k for spec in specs):
        top_k = _column([spec.top_k or vocab_size for spec in specs], np.int64, device)
        kept &= _likeliest(weights, torch.ones_like(weights, dtype=torch.int64), top_k)
    if any(spec.top_p < 1 for spec in specs):
        top_p = _column([spec.top_p for spec in specs], np.float64, device)
        mass = _mass(weights) * kept
        kept &= _likeliest(weights, mass, (top_p * mass.sum(dim=1, keepdim=True)).ceil().long()) | (
            top_p == 1
        )
    return kept


def _likeliest(weights: Tensor, sizes: Tensor, needed: Tensor) -> Tensor:
    """Marks the fewest tokens, taken by falling weight, whose `sizes` add up to `needed`.

    A radix selection: each pass fixes one digit of the lowest weight that is taken.
    """
    bits = weights.view(torch.int32)
    cut = torch.zeros_like(needed)
    for shift in _DIGIT_SHIFTS:
        digits = ((bits >> shift) & (_RADIX - 1)).long()
        histogram = sizes.new_zeros(len(sizes), _RADIX).scatter_add_(1, digits, sizes)
        above = histogram.sum(dim=1, keepdim=True) - histogram.cumsum(dim=1)
        digit = (above >= needed).sum(dim=1, keepdim=True).clamp_(max=_RADIX - 1)
        cut |= digit << shift
        needed = needed - above.gather(1, digit)
        sizes = sizes * (digits == digit)
    return bits >= cut


def _column(values: Sequence[float], dtype: type[np.generic], device: torch.device) -> Tensor:
    return upload(values, dtype, device).unsqueeze(1)
