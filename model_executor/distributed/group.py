"""Joins this process to the other ranks: NCCL on CUDA, gloo on CPU."""

import contextlib
import datetime
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist

from compilation.errors import ConfigError
from model_executor.config import ShardConfig
from model_executor.distributed.collectives import use_group

# A rank may wait for another to download or compile. A dead one is noticed by the executor, not by this.
_PATIENCE = datetime.timedelta(hours=2)
# The rendezvous listens before any rank is told of it.
_REACHING = datetime.timedelta(seconds=30)


def open_store(host: str) -> dist.TCPStore:
    """The rendezvous, on a free port. Left to itself, torch would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_group(shard: ShardConfig, store_address: tuple[str, int], own_host: str, device: str) -> None:
    """The ranks talk over the interface that has `own_host`. They are numbered stage by stage."""
    if interface := _interface_of(own_host):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if _is_loopback(own_host) or name not in os.environ:
                os.environ[name] = interface
    on_gpu, stages = device == "cuda", len(shard.partition) or 1
    with contextlib.nullcontext() if on_gpu else _new_threads_yield():
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=_reach_store(*store_address),
            rank=shard.stage * shard.size + shard.rank,
            world_size=stages * shard.size,
            timeout=_PATIENCE,
            # Connects at once, which cannot be done while a graph is captured.
            device_id=torch.device("cuda", torch.cuda.current_device()) if on_gpu else None,
        )
        if shard.size > 1:
            use_group(
                dist.new_subgroups(shard.size, timeout=_PATIENCE)[0] if stages > 1 else dist.group.WORLD
            )


def _reach_store(host: str, port: int) -> dist.TCPStore:
    try:
        store = dist.TCPStore(host, port, timeout=_REACHING)
    except dist.DistError as error:
        raise ConfigError(
            f"a rank cannot reach the first one at {host}:{port}. The ranks take free ports, so a firewall "
            "must let all ports through between their machines"
        ) from error
    store.set_timeout(_PATIENCE)
    return store


@contextlib.contextmanager
def _new_threads_yield() -> Iterator[None]:
    """Threads that are started in here do not take the core from a running one when they wake.

    Gloo's receiving thread spins while the sender holds their lock. Had it displaced that sender, it would
    spin for a whole time slice, which is many times what the exchange takes.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):  # only Linux has the policy
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _interface_of(host: str) -> str | None:
    wanted = "127.0.0.1" if _is_loopback(host) else host
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(one.address == wanted for one in found)), None)
