"""How many threads the CPU can really run for this process."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from kv.cgroups import enclosing_cgroups

logger = logging.getLogger(__name__)


def limit_threads(root: Path = Path("/")) -> None:
    """Threads that outnumber the cores wait on each other at every kernel, and slow everything down.

    Torch's count, which follows the physical cores and the user's wishes, is only ever lowered.
    """
    cores = usable_cores(root)
    if torch.get_num_threads() > cores:
        torch.set_num_threads(cores)
    logger.info("Threads: %d, on %d usable cores.", torch.get_num_threads(), cores)


def usable_cores(root: Path = Path("/")) -> int:
    """By the affinity mask and any CPU quota. `root` is the directory that holds `proc` and `sys`."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    for directory, is_v2 in enclosing_cgroups(root, "cpu"):
        files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError):  # a group without the controller
            quota, period = " ".join((directory / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)
