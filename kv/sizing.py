"""How much memory there is, and how many blocks to make of it."""

from pathlib import Path
from typing import NamedTuple

import psutil

from kv.cgroups import enclosing_cgroups
from kv.layout import StateLayout
from kv.specs import PoolSize

# A running sequence's own, and snapshots of it and of those that ran before.
_SLOTS_PER_SEQUENCE = 4


class CacheSizeError(ValueError):
    """The memory for the KV cache does not hold one token of one sequence."""


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    # Usage counts the page cache, which the kernel gives up before it kills anything.
    page_cache_fields: tuple[str, str]


_CGROUP_V1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", ("inactive_file", "active_file"))


def least_bytes(layout: StateLayout, counts_blocks: bool) -> int:
    """One slot, and with `counts_blocks` a block for each table."""
    pools = zip(layout.pools(1), layout.block_bytes, strict=True)
    return sum(pool.num_blocks * cost for pool, cost in pools if counts_blocks or pool.block_size is None)


def size_pools(
    layout: StateLayout,
    budget: int,
    max_seqs: int,
    max_len: int,
    requested: int | None,
    num_blocks: int | None,
) -> list[PoolSize]:
    """As much of the budget as can be of use, unless the user has `requested` bytes or set `num_blocks`.

    That counts the blocks for each table. Slots get at most half of the bytes, if there are blocks too.
    """
    costs, budget = dict(enumerate(layout.block_bytes)), requested or budget
    pools = layout.pools(num_blocks or 1)
    slot_bytes = costs.pop(len(pools) - 1) if pools and pools[-1].block_size is None else 0
    row_bytes = sum(cost * len(pools[pool].reaches) for pool, cost in costs.items())
    if max(budget, 0) < (least := least_bytes(layout, counts_blocks=not num_blocks)):
        what = "the state of one sequence" if slot_bytes else "one block"
        raise CacheSizeError(
            f"kv_cache_memory_bytes={requested} is less than {what} of the KV cache. "
            f"Raise it to at least {least}."
            if requested
            else f"Only {max(budget, 0)} bytes are left for the KV cache, and {what} takes {least}. Free "
            "some memory, raise gpu_memory_utilization, lower max_num_batched_tokens, or set the size "
            "yourself with kv_cache_memory_bytes."
        )
    if slot_bytes:
        share = min(budget // 2, budget - row_bytes) if costs else budget
        slots = min(max(1, share // slot_bytes), _SLOTS_PER_SEQUENCE * max_seqs)
        pools[-1], budget = pools[-1]._replace(num_blocks=slots), budget - slots * slot_bytes
    if num_blocks or not costs:
        return pools

    rows, longest = budget // row_bytes, pools[0].blocks_for(max_len)
    windowed = [pool for pool in costs if all(reach.span for reach in pools[pool].reaches)]
    # A pool that has only windows leaves to the others what it cannot use, or what one long sequence needs.
    for pool in windowed if len(windowed) < len(costs) else ():
        held, even = pools[pool].held_by(max_len), rows * len(pools[pool].reaches)
        count = min(even, 2 * max_seqs * held, even if rows >= longest else max(even // 2, 2 * held))
        pools[pool], budget = pools[pool]._replace(num_blocks=count), budget - count * costs.pop(pool)
    rows = budget // sum(cost * len(pools[pool].reaches) for pool, cost in costs.items())
    for pool in costs:
        count = (rows if requested else min(rows, max_seqs * longest)) * len(pools[pool].reaches)
        pools[pool] = pools[pool]._replace(num_blocks=count)
    return pools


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
