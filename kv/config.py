"""The shape and size of the paged cache."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class CacheConfig:
    """The paged KV cache."""

    # This package imports no other, so it spells out the metadata that `compilation.options.option` builds.
    block_size: int | None = field(
        default=None,
        metadata={
            "help": "Tokens in a block. Default: the attention backend's, 16 or for flash_attn 256.",
            "shapes_code": True,
            "minimum": 1,
        },
    )
    kv_cache_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8"] = field(
        default="auto",
        metadata={
            "help": "Type of keys and values; int8 has a scale for each token and head. auto follows dtype.",
            "shapes_code": True,
        },
    )
    enable_prefix_caching: bool = field(
        default=True,
        metadata={"help": "Reuse the blocks of a prompt's prefix across requests.", "shapes_code": False},
    )
    kv_cache_memory_bytes: int | None = field(
        default=None,
        metadata={
            "help": "Size of the pool in bytes. Default: from free memory.",
            "shapes_code": False,
            "minimum": 1,
        },
    )
    num_gpu_blocks_override: int | None = field(
        default=None,
        metadata={"help": "Size of the pool in blocks, on any device.", "shapes_code": False, "minimum": 1},
    )
    gpu_memory_utilization: float = field(
        default=0.92,
        metadata={
            "help": "Share of the GPU's memory for weights, activations, graphs and pool together.",
            "shapes_code": False,
            "minimum": 0,
            "maximum": 1,
        },
    )

    def __post_init__(self) -> None:
        for name in ("block_size", "kv_cache_memory_bytes", "num_gpu_blocks_override"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be an integer of at least 1; got {value!r}")
        if not isinstance(self.enable_prefix_caching, bool):
            raise ValueError(
                f"enable_prefix_caching must be true or false; got {self.enable_prefix_caching!r}"
            )
        share = self.gpu_memory_utilization
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1; got {share!r}")
