"""What the tests need to know about Ray's processes."""

import contextlib
import ipaddress
import re

import psutil

from tests.support.servers import eventually


def replica_process(log, number):
    """The latest process of a replica, from its line in the log."""
    pattern = rf"Replica {number} is ready: process (\d+)"
    return psutil.Process(int(eventually(lambda: re.findall(pattern, log.read_text()))[-1]))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def addresses_in_use(processes):
    """Those that the processes listen on or are connected to."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                address = ipaddress.ip_address((connection.raddr or connection.laddr).ip)
                found.add(getattr(address, "ipv4_mapped", None) or address)
    return found
