"""The ops that a program is raised to, as they act on one whole sequence. `recipe` maps each to a layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from compilation.ops import encoder, recurrent, reference
from model_executor.models.importer.attention import Scoring
from model_executor.models.importer.masks import visible


def weight(name: str) -> Tensor:
    """A parameter of the model, by Transformers' name."""
    raise NotImplementedError


def constant() -> Tensor:
    """Its node has the value."""
    raise NotImplementedError


def spread(x: Tensor, positions: Tensor) -> Tensor:
    """The same row for every token."""
    return x.expand(positions.shape[0], *x.shape)


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table)


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], transposed: bool) -> Tensor:
    out = torch.cat([x @ (each if transposed else each.T) for each in weights], dim=1)
    return out + torch.cat(list(biases)) if biases else out


def routed_linear(x: Tensor, ids: Tensor, stack: Tensor, transposed: bool) -> Tensor:
    """x is [T, 1 or k, K] and ids [T, k]."""
    stack, x = stack if transposed else stack.mT, x.expand(-1, ids.shape[1], -1)
    out = x.new_empty(*ids.shape, stack.shape[2])
    for expert in [] if x.is_meta else ids.unique().tolist():
        out[ids == expert] = x[ids == expert] @ stack[expert]
    return out


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return reference.top_k(x, k)


def rms_norm(x: Tensor, scale: Tensor | None, eps: float, offset: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], None if scale is None else scale + offset, eps)


def layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], None if scale is None else scale + offset, bias, eps)


def activate(x: Tensor, activation: str) -> Tensor:
    return reference.activate(x, activation)


def gated_activation(x: Tensor, activation: str) -> Tensor:
    return reference.gated_activation(x, activation)


def rotary(x: Tensor, cos_sin: Tensor, interleaved: bool, offset: int) -> Tensor:
    """`cos_sin` has a row for each token, which depends on nothing but its position."""
    return reference.rotary_embedding(x, torch.arange(len(x), device=x.device), cos_sin, interleaved, offset)


def all_reduce(x: Tensor) -> Tensor:
    """A rank is imported by itself."""
    return x


def pooled(x: Tensor) -> Tensor:
    """Marks the hidden state that a pooling model pools."""
    return x


def image_rows(x: Tensor, level: int) -> Tensor:
    """Marks where the rows of images come in."""
    return x


def attention(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    """Each is [T, heads, features]."""
    if query.is_meta:
        return query.new_empty(*query.shape[:2], value.shape[2])
    if scoring.two_sided:
        out, starts = torch.empty_like(query), torch.tensor([0, len(query)])
        encoder.encoder_attention(query, key, value, sinks, starts, out, scoring.scale, scoring.window)
        return out
    key, value = (x.repeat_interleave(scoring.heads // x.shape[1], 1) for x in (key, value))
    positions = torch.arange(len(query))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if scoring.slopes:
        scores += torch.tensor(scoring.slopes)[:, None, None] * (positions - positions[:, None])
    scores.masked_fill_(~visible(positions[:, None], positions, scoring.window, scoring.chunk), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(query)], value)


def latent_attention(
    query: Tensor, shared: Tensor, latent: Tensor, weight: Tensor, scoring: Scoring
) -> Tensor:
    """The weight makes each head's value, and its key but for the `shared` features at the end."""
    by_head, own = (latent @ weight.T).unflatten(1, (scoring.heads, -1)), query.shape[2] - shared.shape[1]
    key = torch.cat([by_head[..., :own], shared[:, None].expand(-1, scoring.heads, -1)], dim=2)
    return attention(query, key, by_head[..., own:], None, scoring)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, dilation: int) -> Tensor:
    """The weight is [channels, taps]."""
    out, history = x.new_empty(x.shape), x.new_empty(1, weight.shape[1] * dilation, x.shape[1])
    if not x.is_meta:
        recurrent.conv(x, weight.T, bias, history, *_one_sequence(len(x)), out, activation, dilation)
    return out


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    scale: float,
    normalize: bool,
) -> Tensor:
    out, state = (
        value.new_empty(value.shape),
        value.new_empty(1, value.shape[1], key.shape[2], value.shape[2]),
    )
    if not value.is_meta:
        step = _one_sequence(len(value))
        recurrent.scan(query, key, value, log_decay, beta, rates, state, *step, out, scale, normalize)
    return out


def _one_sequence(length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return torch.tensor([[-1]]), torch.full([length], -1), torch.tensor([0, length]), torch.tensor([length])


MIXERS = (attention, latent_attention, conv, scan)
