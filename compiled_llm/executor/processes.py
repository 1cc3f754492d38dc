"""Ranks in processes on this machine."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from multiprocessing.connection import Connection, Pipe

from compiled_llm.executor.interface import LOOPBACK, Place, RankFailedError
from model_executor.platforms.cores import divide_cores, usable_cores

_SECONDS_TO_END = 2


class ProcessExecutor:
    """Each process runs a module of ours. Unlike multiprocessing's, it neither imports the user's script
    again nor is forked from a process that has threads."""

    def __init__(self, ranks: range, device: str, host: str = LOOPBACK) -> None:
        """`host` is this machine's address, if there are ranks on others."""
        import torch

        size = len(ranks)
        # The variable is for each process; torch's own count is for the whole machine.
        wanted = torch.get_num_threads() // (1 if os.environ.get("OMP_NUM_THREADS") else size)
        threads = max(1, min(wanted, usable_cores() // size))
        self.places = [Place(host, threads, gpu) for gpu in range(size)]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self.connections: dict[int, Connection] = {}
        self._killing = threading.Lock()
        self._killed = False
        cores = divide_cores(size) if device == "cpu" else None
        try:
            for index, rank in enumerate(ranks):
                self._start(rank, threads)
                if cores:
                    os.sched_setaffinity(self._processes[rank].pid, cores[index])
        except BaseException:
            self.kill()
            self.close()
            raise

    def send(self, message: bytes) -> None:
        for rank, connection in self.connections.items():
            try:
                connection.send_bytes(message)
            except OSError:
                raise self._death(rank) from None

    def receive(self, ranks: Collection[int], timeout: float) -> dict[int, bytes]:
        poll, answers = select.poll(), {}
        by_descriptor = {self.connections[rank].fileno(): rank for rank in ranks}
        for descriptor in by_descriptor:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(1000 * timeout):
            rank = by_descriptor[descriptor]
            try:
                answers[rank] = self.connections[rank].recv_bytes()
            except (EOFError, OSError):
                raise self._death(rank) from None
        if not answers:
            # A child of a dead rank may be holding its socket open.
            for rank, process in self._processes.items():
                if process.poll() is not None:
                    raise self._death(rank)
        return answers

    def kill(self, failure: str | None = None) -> None:
        with self._killing:
            if self._killed:
                return
            try:
                self._signal(signal.SIGTERM)
                deadline = time.monotonic() + _SECONDS_TO_END
                for process in self._processes.values():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(max(0, deadline - time.monotonic()))
            finally:
                self._signal(signal.SIGKILL)
                self._killed = True
            for process in self._processes.values():
                process.wait()

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()

    def _start(self, rank: int, threads: int) -> None:
        self.connections[rank], theirs = Pipe()
        variables = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": str(threads),
        }
        arguments = map(str, (rank, theirs.fileno(), os.getpid()))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "compiled_llm.executor.rank_process", *arguments],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                # Standard output is for the engine's results.
                stdout=2,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches only the engine, which may abort its requests and go on. A new session
                # would do that too, but Linux may schedule each session as a group of its own.
                process_group=0,
            )
        self._processes[rank] = process

    def _signal(self, number: int) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def _death(self, rank: int) -> RankFailedError:
        process = self._processes[rank]
        try:
            status = process.wait(1)
        except subprocess.TimeoutExpired:
            return RankFailedError(f"rank {rank} (pid {process.pid}) has closed its connection")
        how = f"of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        hint = "; the system kills a process when memory runs out" if status == -signal.SIGKILL else ""
        return RankFailedError(f"rank {rank} (pid {process.pid}) died {how}{hint}")
