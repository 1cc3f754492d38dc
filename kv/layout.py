"""The shape of the KV cache, as plain numbers."""

from dataclasses import dataclass

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
_SCALE_BYTES = 4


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
    def stored_dim(self) -> int:
        """Elements of a key or a value. In int8, the bytes of its fp32 scale follow its codes."""
        return self.head_dim + (_SCALE_BYTES if self.dtype == "int8" else 0)

    @property
    def block_bytes(self) -> int:
        """What one block id costs: its keys and its values, in every layer."""
        elements = self.block_size * self.num_kv_heads * self.stored_dim
        return 2 * self.num_layers * elements * _ELEMENT_BYTES[self.dtype]
