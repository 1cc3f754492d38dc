"""How much memory there is, and how many blocks to make of it."""

from pathlib import Path
from typing import Any, NamedTuple

import psutil

from kv.cgroups import enclosing_cgroups
from kv.layout import CacheLayout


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


def count_blocks(cache_config: Any, layout: CacheLayout, budget_bytes: int, most_useful_blocks: int) -> int:
    """The size of the pool: what the user set, or else as much of the budget as can be of use."""
    if cache_config.num_gpu_blocks_override is not None:
        return cache_config.num_gpu_blocks_override
    if (requested := cache_config.kv_cache_memory_bytes) is not None:
        if requested < layout.block_bytes:
            raise CacheSizeError(
                f"kv_cache_memory_bytes={requested} is less than one block of the KV cache. "
                f"Raise it to at least {layout.block_bytes}."
            )
        return requested // layout.block_bytes
    if budget_bytes < layout.block_bytes:
        raise CacheSizeError(
            f"Only {max(budget_bytes, 0)} bytes are left for the KV cache, and one block takes "
            f"{layout.block_bytes}. Free some memory, raise gpu_memory_utilization, lower "
            "max_num_batched_tokens, or set the size yourself with kv_cache_memory_bytes."
        )
    return min(budget_bytes // layout.block_bytes, most_useful_blocks)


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
