"""How a matrix is quantized."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Scheme:
    bits: Literal[4, 8]
    # Inputs that share a scale: a multiple of 32, or 0 for all of them.
    group: int
    scale_dtype: Literal["float16", "float32"]
    # Whether the matmul's input may be rounded to int8 too.
    int8_activations: bool
    # Whether the layers that ask for it get a scale for each input too; see `rounding.input_scales`.
    balanced: bool = False


# Takes a layer's name without the checkpoint's prefix, as in "layers.0.mlp.up_proj" or "lm_head". The head
# has that name even if it is tied. None leaves the layer in floating point.
SchemeOf = Callable[[str], Scheme | None]
