"""The cores that this process can really use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kv.cgroups import enclosing_cgroups


def usable_cores(root: Path = Path("/")) -> int:
    """By the affinity mask and any CPU quota. `root` is the directory that holds `proc` and `sys`."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas(root)])))


def physical_cores(root: Path = Path("/")) -> int:
    """Those in the affinity mask, where the hardware threads of a core count as one."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return len({tuple(_position(core, root)) or core for core in allowed})


def _quotas(root: Path) -> Iterator[float]:
    for directory, is_v2 in enclosing_cgroups(root, "cpu"):
        files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError):  # a group without the controller
            quota, period = " ".join((directory / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)


def divide_cores(parts: int, root: Path = Path("/")) -> list[list[int]] | None:
    """Equal sets that keep to a socket where they can, and keep a core's hardware threads together.

    None where a process cannot be bound to cores, or there are too few.
    """
    if not hasattr(os, "sched_getaffinity"):
        return None
    cores = sorted(os.sched_getaffinity(0), key=lambda core: (_position(core, root), core))
    each = len(cores) // parts
    return [cores[part * each : (part + 1) * each] for part in range(parts)] if each else None


def _position(core: int, root: Path) -> list[int]:
    topology = root / f"sys/devices/system/cpu/cpu{core}/topology"
    try:
        return [int((topology / name).read_text()) for name in ("physical_package_id", "core_id")]
    except (OSError, ValueError):
        return []
