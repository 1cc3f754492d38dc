"""The CUDA kernels. Importing this package registers each as the `triton` overload of its op.

No launch reads a tensor on the host, so all are safe in a CUDA graph. None is tuned at its launch, and no
size of a batch is compiled in.
"""

from model_executor.kernels.triton import (
    activation,
    attention,
    encoder,
    linear,
    moe,
    norm,
    quantized,
    recurrent,
    rope_cache,
    routed,
    scaled_int8,
)

__all__ = [
    "activation",
    "attention",
    "encoder",
    "linear",
    "moe",
    "norm",
    "quantized",
    "recurrent",
    "rope_cache",
    "routed",
    "scaled_int8",
]
