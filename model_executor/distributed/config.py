"""Which part of the model a runner holds."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ShardConfig:
    rank: int = field(default=0, metadata={"shapes_code": True})
    size: int = field(default=1, metadata={"shapes_code": True})
