"""Which part of the model a runner holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Tensor = TypeVar("Tensor")
# `collectives` fills this in. The engine's host side reads configs too, and must not import torch.
COLLECTIVES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class ShardConfig:
    """Every rank's part has the same shapes, so all of them run the same compiled code."""

    rank: int = field(default=0, metadata={"shapes_code": False})
    size: int = field(default=1, metadata={"shapes_code": True})

    def span(self, count: int) -> range:
        """This rank's part of `count` heads or features."""
        each, rest = divmod(count, self.size)
        if rest:
            raise ValueError(f"tensor_parallel_size {self.size} does not divide a layer's size of {count}")
        return range(self.rank * each, (self.rank + 1) * each)

    def kv_span(self, count: int) -> range:
        """As `span`, but ranks that outnumber the heads each keep the one that their queries read."""
        if self.size % count:
            return self.span(count)
        head = self.rank * count // self.size
        return range(head, head + 1)

    def kv_heads(self, count: int) -> int:
        return len(self.kv_span(count))

    def vocabulary_span(self, count: int) -> range:
        """Where the ranks do not divide `count`, the last one's tokens overlap those before them."""
        each = -(-count // self.size)
        start = min(self.rank * each, count - each)
        return range(start, start + each)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks."""
        return x if self.size == 1 else COLLECTIVES["all_reduce"](x)
