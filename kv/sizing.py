"""How much memory there is, and how many blocks to make of it."""

import math
from pathlib import Path
from typing import NamedTuple

import psutil

from kv.cgroups import enclosing_cgroups
from kv.specs import PoolSize, StateLayout


class CacheSizeError(ValueError):
    """The memory for the KV cache does not hold one block."""


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    # Usage counts the page cache, which the kernel gives up before it kills anything.
    page_cache_fields: tuple[str, str]


_CGROUP_V1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", ("inactive_file", "active_file"))


def size_pools(
    layout: StateLayout,
    budget: int,
    max_seqs: int,
    max_len: int,
    requested: int | None,
    num_blocks: int | None,
) -> list[PoolSize]:
    """As much of the budget as can be of use, unless the user has `requested` bytes or set `num_blocks`.

    Tables of tokens all hold equally many. State for each sequence gets at most half of the bytes.
    """
    costs = dict(zip(layout.block_sizes, layout.block_bytes, strict=True))
    sequence_bytes, budget = costs.pop(None, 0), requested or budget
    # The fewest tokens that fill whole blocks in every table.
    span = math.lcm(*filter(None, costs))
    span_bytes = sum(cost * span // size for size, cost in costs.items() if size)
    if max(budget, 0) < (least := sequence_bytes + (0 if num_blocks else span_bytes)):
        raise CacheSizeError(
            f"kv_cache_memory_bytes={requested} is less than one block of the KV cache. "
            f"Raise it to at least {least}."
            if requested
            else f"Only {max(budget, 0)} bytes are left for the KV cache, and one block takes {least}. Free "
            "some memory, raise gpu_memory_utilization, lower max_num_batched_tokens, or set the size "
            "yourself with kv_cache_memory_bytes."
        )
    share = min(budget // 2, budget - span_bytes) if costs else budget
    sequences = min(max(1, share // max(sequence_bytes, 1)), max_seqs)
    spans = (budget - sequences * sequence_bytes) // max(span_bytes, 1)
    spans = num_blocks or (spans if requested else min(spans, max_seqs * -(-max_len // span)))
    return [PoolSize(spans * span // size if size else sequences, size) for size in layout.block_sizes]


def host_memory_available(root: Path = Path("/")) -> int:
    """Bytes that this process can still take: the least that the machine or any enclosing cgroup allows.

    `root` is the directory that holds `proc` and `sys`.
    """
    available = psutil.virtual_memory().available
    for directory, is_v2 in enclosing_cgroups(root, "memory"):
        files = _CGROUP_V2 if is_v2 else _CGROUP_V1
        # A hierarchy's root, and a group without the memory controller, have no such files.
        if (directory / files.limit).exists() and (directory / files.usage).exists():
            limit = (directory / files.limit).read_text().strip()
            if limit != "max":
                available = min(available, int(limit) - _unreclaimable_bytes(directory, files))
    return max(available, 0)


def _unreclaimable_bytes(directory: Path, files: _CgroupFiles) -> int:
    usage = int((directory / files.usage).read_text())
    statistics = directory / "memory.stat"
    if not statistics.exists():
        return usage
    fields = dict(line.split() for line in statistics.read_text().splitlines())
    return max(usage - sum(int(fields.get(name, 0)) for name in files.page_cache_fields), 0)
