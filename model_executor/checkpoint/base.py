"""What every kind of checkpoint shares."""

from typing import NamedTuple

# The dtype of a weight that is stored as codes and scales.
QUANTIZED = "quantized"


class CheckpointError(ValueError):
    """A model's files are missing, damaged, or describe something that the engine cannot run."""


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it, such as BF16
