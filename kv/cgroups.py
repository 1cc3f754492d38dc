"""Finds the control groups whose limits bind this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def enclosing_cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Each group's directory, and whether it is of version 2. `root` holds `proc` and `sys`."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        is_v2 = not controllers
        if not is_v2 and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("" if is_v2 else controller)
        # A container may mount one of the enclosing groups as the root, so that only a tail of the name
        # exists below it. The longest tail that exists is this process's group.
        parts = PurePosixPath(name).parts[1:]
        yield mount, is_v2
        for first in range(len(parts)):
            if mount.joinpath(*parts[first:]).is_dir():
                for last in range(first, len(parts)):
                    yield mount.joinpath(*parts[first : last + 1]), is_v2
                break
