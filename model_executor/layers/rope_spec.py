"""The numbers of a rotary embedding. Configs are read without torch, so this is apart from the layer."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RopeSpec:
    rope_type: str
    theta: float
    rotary_dim: int
    # The numbers of the scaling scheme, under Transformers' names.
    scaling: tuple[tuple[str, Any], ...] = ()
