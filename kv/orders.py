"""What an engine asks of the tiers under its prefix cache, and what they answer. Plain data."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from kv.prefix_cache import BlockKey

# The number of a pool, and of a block or slot in it.
Place = tuple[int, int]


def block_name(fingerprint: bytes, group: int, key: BlockKey) -> bytes:
    """Stands for a block's contents in any process. `fingerprint` covers all that the key does not."""
    suffix = key.digest()[:8] + group.to_bytes(2)
    return hashlib.sha256(b"".join((fingerprint, suffix, *key))).digest()[:16] + suffix


def hash_and_group(name: bytes) -> tuple[int, int]:
    return int.from_bytes(name[16:24]), int.from_bytes(name[24:26])


class Block(NamedTuple):
    name: bytes
    place: Place


class Lookup(NamedTuple):
    names: list[bytes]
    # Unless so many of the first are all found, the others are of no use.
    num_required: int


@dataclass(slots=True)
class Orders:
    """They take effect in the order of the fields. Lookups and loads are jobs, and go by their ids."""

    # Rises with each exchange.
    number: int
    stores: list[Block] = field(default_factory=list)
    # Places that the next step or load may overwrite, though a store may not have read them yet.
    reused: list[Place] = field(default_factory=list)
    discards: list[bytes] = field(default_factory=list)
    lookups: dict[int, Lookup] = field(default_factory=dict)
    loads: dict[int, list[Block]] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    # After this, no earlier order touches the pools.
    lets_go: bool = False
    finishes_stores: bool = False
    # How many seconds the answer may wait for a job to end.
    patience: float = 0


class Report(NamedTuple):
    """One rank's answer."""

    # For each job that has ended since the last report, which of its blocks were found.
    done: dict[int, list[bool]]
    # The stores of all orders with a lower number have been made.
    oldest_open: int
    # Names that have come into host memory (True) or left it.
    host_changes: list[tuple[bytes, bool]]
