"""A temporary folder and the compilers that work in it. However this process ends, neither outlives it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

# It leads the compilers' process group, and waits for the end of a pipe that only its parent can write to.
_JANITOR = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGTERM)
import shutil, time
for pause in (0.05, 0.2):
    time.sleep(pause)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
os.killpg(0, signal.SIGKILL)
"""
# For a compiler to remove its own half-written output.
_GRACE_SECONDS = 0.05
# Compilers run side by side, and must leave a core to the tracing, which cannot be divided.
_NICENESS = 5

_open: dict[Path, "Workshop"] = {}
os.register_at_fork(after_in_child=_open.clear)


class AbandonedError(Exception):
    """The start that wanted this work has failed, or was interrupted."""


class Workshop:
    def __init__(self, folder: Path) -> None:
        """Takes over `folder`, and removes it on closing."""
        self.folder, self._running, self._stopped, self._lock = folder, 0, False, threading.RLock()
        command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(folder)]
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        _open[folder] = self

    def run(self, command: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
        with self._lock:
            self._require_wanted()
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                env={**os.environ, "TMPDIR": str(self.folder)},
                process_group=self._janitor.pid,
            )
            self._running += 1
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.setpriority(os.PRIO_PGRP, self._janitor.pid, niceness)
        output = process.communicate()
        with self._lock:
            self._running -= 1
            self._require_wanted()
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def stop(self) -> None:
        """Ends its compilers, from any thread. Whoever waits for one gets an AbandonedError."""
        with self._lock:
            was_stopped, self._stopped = self._stopped, True
            if self._running and not was_stopped:
                os.killpg(self._janitor.pid, signal.SIGTERM)
                time.sleep(_GRACE_SECONDS)

    def close(self) -> None:
        with self._lock:
            self.stop()
            shutil.rmtree(self.folder, ignore_errors=True)
            if _open.pop(self.folder, None):
                with self._janitor, contextlib.suppress(OSError):
                    os.killpg(self._janitor.pid, signal.SIGKILL)

    def _require_wanted(self) -> None:
        if self._stopped:
            raise AbandonedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_in(folder: Path, command: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    """`folder` is one that the compile cache has given to a build."""
    if (workshop := _open.get(folder)) is None:
        raise AbandonedError
    return workshop.run(command)


def clean_up_and_die(number: int, _frame: object) -> None:
    """A signal handler, with which all is gone before the process is, and not a moment after it."""
    # The janitors stay, for whatever other threads do in the meantime.
    for workshop in list(_open.values()):
        workshop.stop()
        shutil.rmtree(workshop.folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process does not die of that.
