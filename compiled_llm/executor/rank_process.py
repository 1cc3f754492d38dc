"""The program of a rank under mp. Its arguments: the rank, a socket's descriptor, and the engine's pid."""

import contextlib
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection


def main(rank: int, descriptor: int, engine_pid: int) -> None:
    threading.Thread(target=_end_with, args=(engine_pid,), daemon=True).start()
    # Unwinds the stack, so that a build under way removes its temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # A terminal may otherwise stop a process outside its foreground group for logging.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)

    from compiled_llm.executor.rank import Rank

    answer = Rank(rank).answer
    try:
        while True:
            connection.send_bytes(answer(connection.recv_bytes()))
    except SystemExit:
        # Tearing down a process group waits for the other ranks, which may be gone.
        os._exit(128 + signal.SIGTERM)
    except (EOFError, ConnectionError):
        _end()


def _end_with(engine_pid: int) -> None:
    """The rank may be compiling, or waiting for another, when the engine's process is killed."""
    while os.getppid() == engine_pid:
        time.sleep(0.5)
    _end()


def _end() -> None:
    """The group holds this process and its compilers."""
    with contextlib.suppress(OSError):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
