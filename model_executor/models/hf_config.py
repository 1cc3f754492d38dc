"""Reads config.json without Transformers, whose import would double a warm start."""

import math
from collections.abc import Mapping
from typing import Any

from model_executor.checkpoint import CheckpointError

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_DTYPES = ("bfloat16", "float16", "float32")
_LAYER_TYPES = ("full_attention", "sliding_attention")


class UnsupportedError(CheckpointError):
    """A built-in family cannot run this config, though Transformers' own code may."""


class HFConfig:
    """Every reader checks its value, so that a malformed file is refused with the key's name."""

    def __init__(self, values: Mapping[str, Any], architecture: str) -> None:
        self.values = values
        self.architecture = architecture

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """Defaults stand in for absent keys only: an explicit null often means "off"."""
        return HFConfig({**defaults, **self.values}, self.architecture)

    def with_values(self, **values: Any) -> "HFConfig":
        return HFConfig({**self.values, **values}, self.architecture)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise malformed(key, f"an integer of at least {least}", value)
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or zero):
            raise malformed(key, "a number of at least 0" if zero else "a positive number", value)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise malformed(key, "true or false", value)
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or any(type(item) is not kind for item in value):
            raise malformed(key, f"a list of {kind.__name__}", value)
        return list(value)

    def section(self, key: str) -> "HFConfig":
        """The object under `key`; empty if there is none."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise malformed(key, "an object", value)
        return HFConfig(value, self.architecture)

    def refuse(self, key: str, feature: str) -> None:
        if self.get(key):
            raise UnsupportedError(
                f"config.json sets {key}, but {feature} is not supported for {self.architecture}"
            )

    def dtype(self) -> str | None:
        name = self.get("dtype", self.get("torch_dtype"))
        if name is not None and name not in _DTYPES:
            raise malformed("dtype", f"one of {', '.join(_DTYPES)}", name)
        return name

    def activation(self, key: str, default: str) -> str:
        name = self.get(key, default)
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise UnsupportedError(
                f"config.json: the {key} {name!r} is not supported; these are: {', '.join(ACTIVATIONS)}"
            )
        return ACTIVATIONS[name]

    def window(self) -> int:
        """0 where the model has none."""
        return 0 if self.get("sliding_window") is None else self.size("sliding_window")

    def windows(self, slides_by_default: list[bool]) -> list[int]:
        """Each layer's window, or 0. `layer_types` says which layers have one; older files have a rule."""
        slides = slides_by_default
        if kinds := self.items("layer_types", str):
            if unknown := [kind for kind in kinds if kind not in _LAYER_TYPES]:
                raise UnsupportedError(
                    f"config.json: the layer type {unknown[0]!r} is not supported; "
                    f"these are: {', '.join(_LAYER_TYPES)}"
                )
            if len(kinds) != len(slides):
                raise CheckpointError(
                    f"config.json: layer_types has {len(kinds)} entries for {len(slides)} layers"
                )
            slides = [kind == "sliding_attention" for kind in kinds]
        return [self.size("sliding_window") if sliding else 0 for sliding in slides]


def malformed(key: str, expected: str, value: Any) -> CheckpointError:
    return CheckpointError(f"config.json: {key} must be {expected}, not {value!r}")
