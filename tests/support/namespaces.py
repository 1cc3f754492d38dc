"""Two network namespaces and a veth pair between them. They reach nothing else."""

import contextlib
import shutil
import subprocess
import uuid

import pytest

ADDRESSES = ("10.213.0.1", "10.213.0.2")


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Machines:
    def __init__(self, names):
        self._names = names

    def prefix(self, number):
        """Of a command that is to run there."""
        return ["ip", "netns", "exec", self._names[number]]

    def processes(self):
        listings = (subprocess.check_output(["ip", "netns", "pids", name]) for name in self._names)
        return [int(pid) for listing in listings for pid in listing.split()]

    def cut_link(self):
        """Both ends stay up, and neither hears of it, as when a switch between them fails."""
        for name, other in zip(self._names, reversed(ADDRESSES), strict=True):
            nobody = ["lladdr", "02:00:00:00:00:99", "dev", "wire", "nud", "permanent"]
            _ip("-n", name, "neighbour", "replace", other, *nobody)


@contextlib.contextmanager
def two_machines():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    names = [f"compiled-llm-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                _ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"may not make a network namespace: {error.stderr.decode()}")
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _ip("-n", name, "link", "set", device, "up")
        yield Machines(names)
