"""Tells a machine's own file systems from those that it shares with others."""

import contextlib
import os
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
# The beginnings of their types' names. FUSE is how object stores are mounted.
_SHARED = (
    "nfs",
    "cifs",
    "smb",
    "fuse",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "wekafs",
    "afs",
    "9p",
    "virtiofs",
)


def is_shared(path: Path) -> bool:
    """There, a file that another machine deletes is gone even for a process that has it mapped."""
    device = path.stat().st_dev
    with contextlib.suppress(FileNotFoundError):  # only Linux has it
        for mount in os.fsdecode(_MOUNTS.read_bytes()).splitlines():
            if mount.split()[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return mount.partition(" - ")[2].startswith(_SHARED)
    return False
