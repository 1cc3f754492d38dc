"""The process of one replica, as Ray Serve runs it."""

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import ray
from ray import serve

from compilation.errors import ConfigError
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.logs import configure_logging
from compiled_llm.config.seeds import derived_seed
from compiled_llm.ray_cluster import confine_serve_replica, take_number
from compiled_llm.replicas.calls import Order, Result
from compiled_llm.replicas.host import Host
from compiled_llm.server.service import EngineService, Offer, start_engine_service
from kv.host_share import share_host
from model_executor.config import KVTransferConfig

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


class Setup(NamedTuple):
    number: int
    args: EngineArgs
    # They travel here since Ray would write a runtime environment's values into its logs.
    variables: dict[str, str]
    folder: str
    # Its logical CPUs, if the replica is to choose its threads.
    cpus: int | None
    # How many replicas may share its machine, itself included.
    together: int
    # A placement group, which Ray removes when the endpoint's process ends.
    lease: Any


class Replica:
    def __init__(self, setup: Setup) -> None:
        confine_serve_replica()
        self._setup = setup
        self._service: EngineService | None = None
        self._failure: Exception | None = None
        try:
            _adopt_surroundings(setup)
            # A replacement must not repeat the samples of the replicas that went before it.
            if restarts := take_number(serve.get_replica_context().app_name):
                setup.args.seed = derived_seed(setup.args.seed, f"restart {restarts}")
            if (
                isinstance(transfer := setup.args.kv_transfer_config, KVTransferConfig)
                and not transfer.kv_port
            ):
                setup.args.kv_transfer_config = replace(transfer, kv_ip=ray.util.get_node_ip_address())
            self._service = start_engine_service(setup.args)
        except Exception as error:
            # Serve would try again and again, and bury the message in a traceback.
            self._failure = error
            if not isinstance(error, ValueError):
                logger.exception("Replica %d failed to start.", setup.number)
            return
        self._host = Host(self._service)
        self._watching = asyncio.create_task(self._watch(self._service))
        # A full collection over all of torch's objects would stall every stream.
        gc.freeze()
        address = ray.util.get_node_ip_address()
        message = "Replica %d is ready: process %d on %s, with the seed %d."
        logger.info(message, setup.number, os.getpid(), address, setup.args.seed)

    async def offer(self) -> Offer | Exception:
        """Or why the replica has not started."""
        if self._service is not None:
            return self._service.offer
        if isinstance(self._failure, ValueError):
            return ConfigError(str(self._failure))
        return RuntimeError(f"replica {self._setup.number} failed to start: {self._failure!r}")

    async def results(self, session: str) -> AsyncIterator[list[Result]]:
        if self._service is None:
            logger.error("The replacement of replica %d cannot start: %s", self._setup.number, self._failure)
            os._exit(1)
        async with contextlib.aclosing(self._host.results(session)) as messages:
            async for results in messages:
                yield results

    async def command(self, session: str, orders: list[Order]) -> None:
        await self._host.command(session, orders)

    async def check_health(self) -> None:
        """Serve calls this every few seconds. Its replicas would outlive an endpoint that was killed."""
        if ray.util.placement_group_table(self._setup.lease).get("state", "REMOVED") == "REMOVED":
            serve.delete(serve.get_replica_context().app_name, _blocking=False)

    def __del__(self) -> None:
        """Serve calls this before it ends the process."""
        if self._service is not None:
            self._service.shutdown()

    async def _watch(self, service: EngineService) -> None:
        """A failed engine ends the process, which is what Serve acts on soonest."""
        while not service.errored:
            await asyncio.sleep(_WATCH_SECONDS)
        try:
            await asyncio.wait_for(asyncio.to_thread(service.shutdown), 5)
        finally:
            os._exit(1)


def _adopt_surroundings(setup: Setup) -> None:
    """Before torch is imported, which reads the number of threads."""
    os.environ.update(setup.variables)
    share_host(setup.together)
    if setup.cpus is not None:
        # Ray counts logical CPUs, and a second thread on a core only slows the kernels.
        logical = psutil.cpu_count() or 1
        threads = setup.cpus * (psutil.cpu_count(logical=False) or logical) // logical
        os.environ["OMP_NUM_THREADS"] = str(max(1, threads))
    # Relative paths then mean what they meant to the user. Another machine may have no such folder.
    with contextlib.suppress(OSError):
        os.chdir(setup.folder)
    configure_logging()
