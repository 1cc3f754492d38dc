"""One description of a model's shape, whatever its config.json calls things."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from model_executor.checkpoint import CheckpointError

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


@dataclass(frozen=True)
class RopeSpec:
    rope_type: str
    theta: float
    rotary_dim: int
    # The numbers of the scaling scheme, under Transformers' names.
    scaling: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class LayerSpec:
    rope: RopeSpec | None
    window: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    checkpoint_dtype: str | None
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: str
    tie_embeddings: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(
                f"config.json: {self.num_kv_heads} key/value heads do not divide {self.num_heads} heads"
            )


class HFConfig:
    """Reads config.json without Transformers, whose import would double a warm start."""

    def __init__(self, values: Mapping[str, Any], architecture: str) -> None:
        self.values = values
        self.architecture = architecture

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """Defaults stand in for absent keys only: an explicit null often means "off"."""
        return HFConfig({**defaults, **self.values}, self.architecture)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise CheckpointError(f"config.json: {key} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or value < 0:
            raise CheckpointError(f"config.json: {key} must be a number of at least 0, not {value!r}")
        return float(value)

    def dtype(self) -> str | None:
        return self.get("dtype", self.get("torch_dtype"))

    def activation(self, key: str, default: str) -> str:
        name = self.get(key, default)
        if name not in ACTIVATIONS:
            raise CheckpointError(
                f"the activation {name!r} is not supported; these are: {', '.join(ACTIVATIONS)}"
            )
        return ACTIVATIONS[name]

    def rope(self, head_dim: int) -> RopeSpec:
        """Takes `rope_parameters` of Transformers 5, or the older `rope_theta` and `rope_scaling`."""
        given = self.get("rope_scaling") or self.get("rope_parameters", {})
        if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
            raise CheckpointError(f"config.json: {self.architecture} cannot take the RoPE settings {given!r}")
        scaling = {key: value for key, value in given.items() if value is not None}
        old_type = scaling.pop("type", "default")
        rope_type = scaling.pop("rope_type", old_type)
        if rope_type not in _ROPE_KEYS:
            raise CheckpointError(
                f"the RoPE type {rope_type!r} is not supported; these are: {', '.join(_ROPE_KEYS)}"
            )
        merged = HFConfig({**self.values, **self.get("rope_parameters", {}), **scaling}, self.architecture)
        for key in _ROPE_KEYS[rope_type]:
            merged.number(key)
        if rope_type in ("llama3", "yarn"):
            limit = self.size("max_position_embeddings")
            original = self.get("original_max_position_embeddings") or merged.size(
                "original_max_position_embeddings", limit
            )
            scaling["original_max_position_embeddings"] = original
            scaling.setdefault("factor", limit / original)
        rotary_dim = int(head_dim * merged.number("partial_rotary_factor", 1.0))
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise CheckpointError(
                f"config.json: RoPE cannot rotate {rotary_dim} of a head's {head_dim} features"
            )
        for key in ("rope_theta", "partial_rotary_factor"):
            scaling.pop(key, None)
        return RopeSpec(
            rope_type, merged.number("rope_theta", 10000.0), rotary_dim, tuple(sorted(scaling.items()))
        )
