"""Bias, penalties, bans and masks. The host says which entries change, and the device changes them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from model_executor.sampling.transfer import upload
from model_executor.step import Penalties, SamplingSpec


def adjust_logits(logits: Tensor, specs: Sequence[SamplingSpec]) -> None:
    if not any(spec.adjusts_logits for spec in specs):
        return
    biases = {row: spec.logit_bias for row, spec in enumerate(specs) if spec.logit_bias}
    penalties = {row: spec.penalties for row, spec in enumerate(specs) if spec.penalties}
    allowed = {row: spec.allowed_token_ids for row, spec in enumerate(specs) if spec.allowed_token_ids}
    banned = {row: spec.banned_token_ids for row, spec in enumerate(specs) if spec.banned_token_ids}
    masks = {row: spec.token_mask for row, spec in enumerate(specs) if spec.token_mask}
    # NaN for a row that is not finite, and otherwise 0.
    faults = logits.amax(dim=1) * 0
    if biases:
        entries = _entries({row: list(bias) for row, bias in biases.items()}, logits.device)
        amounts = [amount for bias in biases.values() for amount in bias.values()]
        logits[entries] += upload(amounts, np.float32, logits.device)
    if penalties:
        _penalize(logits, penalties)
    if allowed:
        entries = _entries(allowed, logits.device)
        kept = logits[entries]
        logits.index_fill_(0, upload(list(allowed), np.int64, logits.device), -torch.inf)
        logits[entries] = kept
    if banned:
        entries = _entries(banned, logits.device)
        logits[entries] = logits.new_full((1,), -torch.inf)
    if masks:
        _mask(logits, masks)
    logits[:, 0].add_(faults)  # so that no mask hides a fault of the model


def _mask(logits: Tensor, masks: dict[int, bytes]) -> None:
    packed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
    forbidden = np.unpackbits(~packed, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
    for row, entries in zip(masks, upload(forbidden, np.bool_, logits.device), strict=True):
        logits[row].masked_fill_(entries, -torch.inf)


def _penalize(logits: Tensor, penalties: dict[int, Penalties]) -> None:
    seen, factors, amounts = {}, [], []
    for row, penalty in penalties.items():
        history = np.array(penalty.token_ids)
        seen[row] = token_ids = np.unique(history)
        generated = np.searchsorted(token_ids, history[penalty.num_prompt_tokens :])
        counts = np.bincount(generated, minlength=len(token_ids))
        factors.append(np.full(len(token_ids), penalty.repetition))
        amounts.append(penalty.frequency * counts + penalty.presence * (counts > 0))
    entries = _entries(seen, logits.device)
    factor = upload(np.concatenate(factors), np.float32, logits.device)
    amount = upload(np.concatenate(amounts), np.float32, logits.device)
    values = logits[entries]
    logits[entries] = torch.where(values > 0, values / factor, values * factor) - amount


def _entries(token_ids: Mapping[int, list[int] | np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """The (rows, columns) index of the given tokens of each row."""
    columns = list(token_ids.values())
    rows = np.repeat(list(token_ids), [len(ids) for ids in columns])
    return upload(rows, np.int64, device), upload(np.concatenate(columns), np.int64, device)
