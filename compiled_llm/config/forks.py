"""Keeps a forked process from waiting for threads that only its parent has."""

import atexit
import contextlib
import ctypes
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

REMEDY = "start the process with multiprocessing's 'spawn' method"
INHERITED = f"this engine belongs to the process that forked this one; make a new engine here, or {REMEDY}"
_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40


def _inherited_torch() -> bool:
    """Whether this process is a fork of one that may have used torch."""
    own, parent = Path("/proc/self"), Path(f"/proc/{os.getppid()}")
    forked = False
    with contextlib.suppress(OSError):
        flags = (own / "stat").read_bytes().rpartition(b")")[2].split()[6]
        forked = "torch" in sys.modules and bool(int(flags) & _PF_FORKNOEXEC)
        # An orphan's parent is another program, and tells nothing.
        if forked and (parent / "auxv").read_bytes() == (own / "auxv").read_bytes():
            return b"libtorch" in (parent / "maps").read_bytes()
    return forked


class _Process:
    # OpenMP may still count on threads of a parent, which forked before this module could dismiss them.
    lacks_threads = _inherited_torch()
    # Another thread was inside our code at the fork, so any lock of any library may be held for ever.
    is_spoilt = False
    inherited_ray = False


# A thread's id, once for each `unsafe_to_fork` that it is in.
_inside: list[int] = []
_menders: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def mend_in_child(owner: T, mend: Callable[[T], None]) -> None:
    """Calls `mend(owner)` in every child that is forked while the owner lives."""
    _menders[owner] = mend


def spoil() -> None:
    _Process.is_spoilt = True


@contextlib.contextmanager
def unsafe_to_fork() -> Iterator[None]:
    """For work that takes locks which a child would find held. In such a child it raises."""
    if _Process.is_spoilt:
        raise RuntimeError(
            "this process was forked while another thread was using an engine, so no engine can run in it; "
            f"fork while engines are idle, or {REMEDY}"
        )
    _inside.append(threading.get_ident())
    try:
        yield
    finally:
        _inside.remove(threading.get_ident())


def avoid_lost_threads() -> None:
    if _Process.lacks_threads:
        logger.warning(
            "Using one thread, as torch's others may have been lost when this process was forked. "
            "To use them all, import CompiledLLM before the fork, or %s.",
            REMEDY,
        )
        sys.modules["torch"].set_num_threads(1)


def require_own_ray() -> None:
    if _Process.inherited_ray:
        raise RuntimeError(f"Ray cannot be used in a fork of the process that started it; {REMEDY}")


def _dismiss_threads() -> None:
    """OpenMP ends this thread's team. Parent and child each start a new one when they next compute."""
    runtime = ctypes.CDLL(None)
    if hasattr(runtime, "omp_pause_resource_all") and not _Process.lacks_threads:
        runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _mend_child() -> None:
    if set(_inside) - {threading.get_ident()}:
        spoil()
    ray: Any = sys.modules.get("ray")
    if hasattr(ray, "is_initialized") and ray.is_initialized():
        _Process.inherited_ray = True
        atexit.unregister(ray.shutdown)  # which would end the parent's job
    for owner, mend in list(_menders.items()):
        mend(owner)


os.register_at_fork(before=_dismiss_threads, after_in_child=_mend_child)
