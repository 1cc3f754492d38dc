"""Places memory on a machine whose cores each have a part of it nearby."""

import contextlib
import ctypes
import functools
import logging
import mmap
import os
import platform
from pathlib import Path

logger = logging.getLogger(__name__)

# Linux's number for the call mbind, and its policy MPOL_INTERLEAVE.
_MBIND, _INTERLEAVE = {"x86_64": 237, "aarch64": 235}, 3


def nodes_in_use(root: Path = Path("/")) -> set[int]:
    """Those of the cores that this process may run on."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    links = (link for core in cores for link in root.glob(f"sys/devices/system/cpu/cpu{core}/node[0-9]*"))
    return {int(link.name.removeprefix("node")) for link in links}


def count_nodes() -> int:
    """Those of the machine that have cores, whichever of them this process may run on."""
    return len({core.parent for core in Path("/sys/devices/system/node").glob("node[0-9]*/cpu[0-9]*")})


def spread_over_nodes(region: mmap.mmap) -> None:
    """Any thread may read any weight, so the pages take turns among the nodes, whose bandwidth then adds up.

    Left alone, they would all go to the node of the thread that loads them.
    """
    if len(nodes := nodes_in_use()) < 2 or platform.machine() not in _MBIND or _has_own_policy():
        return
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    first = map(ctypes.c_ulong, (_MBIND[platform.machine()], start, len(region), _INTERLEAVE))
    if ctypes.CDLL(None, use_errno=True).syscall(
        *first, mask, ctypes.c_ulong(64 * words + 1), ctypes.c_ulong(0)
    ):
        _warn_once(os.strerror(ctypes.get_errno()))


@functools.cache
def _has_own_policy() -> bool:
    """As numactl sets one. The first mapping is the program's own code, which has the process's policy."""
    with contextlib.suppress(OSError), open("/proc/self/numa_maps") as mappings:
        return "default" not in mappings.readline().split()
    return False


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "The weights cannot be spread over the NUMA nodes (%s), which slows decoding. In a container, add "
        "the capability SYS_NICE, or run a rank on each node with tensor_parallel_size.",
        reason,
    )
