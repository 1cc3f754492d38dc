"""Replicas that only compute prompts, whose blocks the others then load.

The one that decodes gets the whole request afterwards, and computes whatever it cannot load. So nothing that
goes wrong here can change a reply.
"""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from compilation.errors import ConfigError
from compiled_llm.chat.conversation import Json
from compiled_llm.config.engine import EngineConfig
from compiled_llm.replicas.link import Learn, Link, ReplicaLostError
from compiled_llm.replicas.routing import Router
from model_executor.config import KVTransferConfig
from model_executor.transfer.commands import GetFingerprint, GetProducerAddresses, UseProducers
from model_executor.transfer.connector import ZMQ_CONNECTOR

logger = logging.getLogger(__name__)

# A prompt that kills its replica must not go on killing them.
_ATTEMPTS = 2
# While a prompt waits, the replicas are asked this often whether they live. One that takes longer than the
# second figure to answer loses its prompts, and gets none until it does.
_PING_SECONDS, _SILENT_SECONDS = 1.0, 5.0


def assign_roles(config: EngineConfig) -> list[dict[str, Any]]:
    """For each replica, the options in which its cache differs from what the user has set."""
    transfer, events = config.kv_transfer_config, config.kv_events_config
    num_prefill = config.parallel_config.num_prefill_replicas
    if num_prefill and passes_addresses(config):
        # Each producer takes a free port, and the pool passes that on.
        transfer = dataclasses.replace(
            transfer or KVTransferConfig(ZMQ_CONNECTOR, "kv_both"),
            kv_port=0,
            kv_connector_extra_config={"secret": secrets.token_hex()},
        )
    elif transfer and transfer.kv_connector == ZMQ_CONNECTOR and transfer.produces:
        raise ConfigError("replicas cannot all produce at one kv_port; set num_prefill_replicas instead")
    if events:
        events.require_room_for(len(config.parallel_config.replicas))
    roles = []
    for place, number in enumerate(config.parallel_config.replicas):
        own: dict[str, Any] = {}
        if transfer and num_prefill:
            role: Any = "kv_producer" if place < num_prefill else "kv_consumer"
            own["kv_transfer_config"] = dataclasses.replace(transfer, kv_role=role)
        if events:
            rank = number if events.data_parallel_rank is None else events.data_parallel_rank + place
            own["kv_events_config"] = dataclasses.replace(events, data_parallel_rank=rank)
        roles.append(own)
    return roles


def passes_addresses(config: EngineConfig) -> bool:
    transfer = config.kv_transfer_config
    return transfer is None or transfer.kv_connector == ZMQ_CONNECTOR


class Prefillers:
    def __init__(
        self,
        links: Sequence[Link],
        router: Router,
        loads: Callable[[Sequence[Link]], dict[int, int]],
        has_addresses: bool,
    ) -> None:
        """`loads` leaves out those that may get no requests. Producers may have addresses to pass on."""
        self.links, self._router, self._loads, self._has_addresses = links, router, loads, has_addresses
        self.retries = 0
        # All by a replica's index. The first has the open pings, each with the time when it was sent.
        self._pings: dict[int, tuple[float, asyncio.Task[None]]] = {}
        self._addresses: dict[int, list[str]] = {}
        self._told: dict[int, list[list[str]]] = {}
        self._has_warned = False

    async def prefill(self, path: str, body: bytes | Json, tenant: int, keys: list[int]) -> None:
        for _ in range(_ATTEMPTS):
            able = self._loads([link for link in self.links if not self._is_silent(link.index)])
            if not able:
                if not self._has_warned:
                    logger.warning("No prefill replica answers, so the others compute their own prompts.")
                self._has_warned = True
                return
            link, self._has_warned = self.links[self._router.choose(keys, able)], False
            try:
                with self._router.serving(link.index, keys) as learn:
                    await self._while_it_answers(link, self._prefill_on(link, learn, path, body, tenant))
                return
            except ReplicaLostError:
                self.retries += 1

    async def introduce(self, consumer: Link) -> None:
        addresses = sorted(each for index, each in self._addresses.items() if not self._is_silent(index))
        if self._told.get(consumer.index, []) != addresses:
            await consumer.ask("control", UseProducers(addresses))
            self._told[consumer.index] = addresses

    async def compare(self, links: Sequence[Link]) -> None:
        answers = await asyncio.gather(
            *(link.ask("control", GetFingerprint()) for link in links), return_exceptions=True
        )
        if len({answer for answer in answers if isinstance(answer, bytes)}) > 1:
            logger.warning(
                "The replicas differ in their devices, libraries or weights, so some cannot use the blocks "
                "of others and will compute prompts again. Each has logged its fingerprint."
            )

    def forget(self, index: int) -> None:
        for known in (self._addresses, self._told):
            known.pop(index, None)

    async def _prefill_on(self, link: Link, learn: Learn, *arguments: Any) -> None:
        is_unknown = self._has_addresses and link.index not in self._addresses
        if is_unknown and isinstance(found := await link.ask("control", GetProducerAddresses()), list):
            self._addresses[link.index] = found
        # The replica that decodes words any refusal.
        await link.ask("prefill", *arguments, learn=learn)

    async def _while_it_answers(self, link: Link, work: Awaitable[None]) -> None:
        """A prompt may take minutes, and Serve takes most of one to notice a process that hangs."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_PING_SECONDS))[0]:
                if self._is_silent(link.index):
                    raise ReplicaLostError
                # All of them, or a prompt would wait again on the next replica of a machine that is gone.
                now = time.monotonic()
                for each in self.links:
                    if each.index not in self._pings:
                        self._pings[each.index] = now, asyncio.create_task(self._ping(each))
            task.result()
        finally:
            if not (task.cancel() or task.cancelled()):
                task.exception()  # which is otherwise logged if the caller was cancelled first

    async def _ping(self, link: Link) -> None:
        with contextlib.suppress(ReplicaLostError):
            await link.ask("check_health")
        del self._pings[link.index]

    def _is_silent(self, index: int) -> bool:
        return index in self._pings and time.monotonic() - self._pings[index][0] > _SILENT_SECONDS
