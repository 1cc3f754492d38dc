"""Rotary position embeddings and their scaling schemes."""

import math

import torch
from torch import Tensor, nn

from model_executor.layers.context import BuildContext
from model_executor.layers.rope_spec import RopeSpec


class RotaryEmbedding(nn.Module):
    def __init__(self, rope: RopeSpec, context: BuildContext) -> None:
        super().__init__()
        if rope not in context.rope_tables:
            context.rope_tables[rope] = cos_sin_table(rope, context.max_model_len).to(context.device)
        self.cos_sin = nn.Buffer(context.rope_tables[rope], persistent=False)
        self.rotate = context.ops.layer_op("rotary_embedding")

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotate(x, positions, self.cos_sin)


def cos_sin_table(rope: RopeSpec, length: int) -> Tensor:
    """In fp32 throughout: models were trained with its rounding of large angles."""
    frequencies = 1.0 / rope.theta ** (torch.arange(0, rope.rotary_dim, 2).float() / rope.rotary_dim)
    scaling = dict(rope.scaling)
    magnitude = 1.0
    if rope.rope_type != "default":
        kept = _unscaled_share(rope, frequencies)
        frequencies = frequencies * kept + frequencies / scaling["factor"] * (1 - kept)
    if rope.rope_type == "yarn":
        magnitude = scaling.get("attention_factor", _yarn_magnitude(scaling))
    angles = torch.outer(torch.arange(length).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude


def _unscaled_share(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """Every scheme blends each frequency with its slowed copy: 1 keeps it, 0 slows it by the whole factor."""
    scaling = dict(rope.scaling)
    if rope.rope_type == "linear":
        return torch.zeros_like(frequencies)
    trained_length = scaling["original_max_position_embeddings"]
    if rope.rope_type == "llama3":
        turns = trained_length * frequencies / math.tau
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return ((turns - low) / (high - low)).clamp(0, 1)

    def pair_that_turns(times: float) -> float:
        return rope.rotary_dim / 2 * math.log(trained_length / (times * math.tau), rope.theta)

    first, last = (
        pair_that_turns(scaling.get("beta_fast") or 32),
        pair_that_turns(scaling.get("beta_slow") or 1),
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.rotary_dim - 1)
    return 1 - ((torch.arange(len(frequencies)) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_magnitude(scaling: dict[str, float]) -> float:
    growth = 0.1 * math.log(max(scaling["factor"], 1.0))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth
