"""A folder for compiled code in a temporary directory, which other users can write to as well."""

import os
import stat
from pathlib import Path


def temporary_root(parent: str | os.PathLike[str]) -> Path:
    return Path(parent, f"compiled-llm-{os.getuid()}").absolute()


def claim(root: Path) -> None:
    """Makes the folder if need be. Raises an OSError unless only this user can decide what is in it."""
    root.mkdir(mode=0o700, exist_ok=True)
    status, parent = root.lstat(), root.parent.stat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError("it is a link, or belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it")
    if parent.st_mode & stat.S_IWOTH and not parent.st_mode & stat.S_ISVTX:
        raise PermissionError(f"other users can replace it, as {root.parent} lacks the sticky bit")
