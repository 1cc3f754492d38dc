"""The shape of the KV cache, as plain numbers."""

from dataclasses import dataclass

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class CacheLayout:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    dtype: str
    # Whether a block keeps each head's keys, and each head's values, together in memory.
    heads_first: bool

    def __post_init__(self) -> None:
        if self.dtype not in _ELEMENT_BYTES:
            raise ValueError(
                f"The KV cache cannot hold {self.dtype!r}; it takes {', '.join(_ELEMENT_BYTES)}."
            )

    @property
    def block_bytes(self) -> int:
        """What one block id costs: its keys and its values, in every layer."""
        elements = self.block_size * self.num_kv_heads * self.head_dim
        return 2 * self.num_layers * elements * _ELEMENT_BYTES[self.dtype]
