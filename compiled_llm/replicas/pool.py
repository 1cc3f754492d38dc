"""Replicas as one Service. A request whose replica dies moves to another, unless its client has output."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from prometheus_client import Metric as Family
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.types import Message, Send

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.chat.conversation import Json
from compiled_llm.engine.metrics import PREFIX
from compiled_llm.replicas.link import Link, ReplicaLostError
from compiled_llm.replicas.routing import Router, prefix_keys
from compiled_llm.replicas.split import Prefillers
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server.admin import Action
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.limits import LARGE_BODY, parse_object
from compiled_llm.server.routes import GENERATING
from compiled_llm.server.service import Offer
from compiled_llm.server.transport import fail_events
from model_executor.control import Command, T

logger = logging.getLogger(__name__)

# A request that kills its replica must not go on killing them.
MAX_ATTEMPTS = 3
# How long a request waits while no replica is alive.
REPLACEMENT_SECONDS = 300
_METRICS_SECONDS = 3
_CATCH_UP_SECONDS = 10


class Pool:
    # A dead replica is replaced, so no failure is final.
    errored = False

    def __init__(
        self, handles: Sequence[Any], offer: Offer, num_prefill: int = 0, has_addresses: bool = False
    ) -> None:
        """`offer` is that of one replica. The first `num_prefill` only compute prompts."""
        self.offer = offer._replace(max_num_seqs=len(handles) * offer.max_num_seqs)
        self._router = router = Router(len(handles))
        self._links = [
            Link(index, each, self._note_change, router.follow) for index, each in enumerate(handles)
        ]
        self._prefillers = Prefillers(self._links[:num_prefill], router, self._loads, has_addresses)
        self._decoders = self._links[num_prefill:]
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._closed = False
        self._retries = 0
        # The actions that a new replica must repeat in order to serve what the others do, oldest first.
        self._standing: dict[tuple[Any, ...], Action] = {}
        # By index, the replicas that are still repeating them, and so get no requests.
        self._behind: dict[int, asyncio.Task[None]] = {}
        self._administering = asyncio.Lock()

    async def start(self) -> None:
        self._tasks = [asyncio.create_task(link.keep_connected()) for link in self._links]
        # The first requests would otherwise all go to the first replica that connects.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(30):
                while not all(link.alive for link in self._links):
                    await self._changed.wait()
                if self._prefillers.links:
                    await self._prefillers.compare(self._links)

    async def respond(self, path: str, body: bytes, send: Send, tenant: int = 0) -> None:
        keys = []
        if path in GENERATING:
            is_large = len(body) > LARGE_BODY
            keys = await asyncio.to_thread(_keys_of, body, tenant) if is_large else _keys_of(body, tenant)
        relay = _Relay(path, send)
        try:
            await self._prefill(path, body, tenant, keys)
            for attempt in range(MAX_ATTEMPTS):
                link = await self._choose(keys, attempt)
                with contextlib.suppress(ReplicaLostError), self._router.serving(link.index, keys) as learn:
                    await self._prefillers.introduce(link)
                    call = link.call("respond", path, body, tenant, learn=learn)
                    async with contextlib.aclosing(call) as messages:
                        async for message in messages:
                            await relay.send(message)
                    return
                if relay.has_output:
                    raise self._failure("the replica that was streaming this request died; send it again")
            raise self._failure(f"{MAX_ATTEMPTS} replicas in turn died while they had this request")
        except EngineDeadError as error:
            if not relay.has_begun:
                raise
            await relay.fail(as_api_error(error))

    async def answer(self, path: str, body: Json) -> Json | ApiError:
        keys = prefix_keys(body) if path in GENERATING else []
        await self._prefill(path, body, 0, keys)
        for attempt in range(MAX_ATTEMPTS):
            link = await self._choose(keys, attempt)
            with contextlib.suppress(ReplicaLostError), self._router.serving(link.index, keys) as learn:
                await self._prefillers.introduce(link)
                return await link.ask("answer", path, body, learn=learn)
        raise self._failure(f"{MAX_ATTEMPTS} replicas in turn died while they had the same line")

    async def control(self, command: Command[T]) -> T:
        """Goes to every replica. One that is replaced later starts without it."""
        if not all(link.alive for link in self._links):
            raise self._failure("a replica is being replaced, so none was given the command; try again")
        sent = command.portable()
        calls = (link.ask("control", sent) for link in self._links)
        answers: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, ReplicaLostError):
                raise self._failure("a replica died during the command, which the others may have run")
            if isinstance(answer, BaseException):
                raise answer
        return command.merge(answers)

    async def administer(self, action: Action, again: bool = False) -> tuple[Json, list[Json]]:
        """Goes to every replica. One that has missed or refused it serves only once it has done it."""
        async with self._administering:
            links = [link for link in self._links if link.alive]
            answers: list[Any] = await asyncio.gather(
                *(link.ask("administer", action, again) for link in links), return_exceptions=True
            )
            done = [answer for answer in answers if not isinstance(answer, BaseException)]
            if done and (subject := action.subject()):
                self._standing.pop(subject, None)
                self._standing[subject] = action
                self.offer = self.offer._replace(models=done[0][1])
                for link in self._links:
                    if link not in links or isinstance(answers[links.index(link)], BaseException):
                        self._fall_behind(link)
        for answer in answers:
            if isinstance(answer, ApiError):
                note = f"; {len(done)} of {len(self._links)} replicas did it" if done else ""
                raise ApiError(answer.status, f"{answer}{note}", answer.param)
        if not done:
            raise self._failure("no replica is alive; they are being replaced")
        return action.merge([answer for answer, _ in done]), self.offer.models

    async def check_health(self) -> None:
        if not self._loads(self._decoders):
            raise self._failure("no replica is alive; they are being replaced")

    async def metrics(self) -> list[Family]:
        merged: dict[str, Family] = {}
        for index, families in enumerate(await asyncio.gather(*map(_metrics_of, self._links))):
            for family in families:
                into = merged.setdefault(family.name, Family(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"engine": str(index)}, sample.value)
        model, labels = self.offer.models[0]["id"], ["model_name", "engine"]
        alive = GaugeMetricFamily(PREFIX + "replica_alive", "replica alive", labels=labels)
        deaths = CounterMetricFamily(PREFIX + "replica_deaths", "replica deaths", labels=labels)
        for link in self._links:
            alive.add_metric([model, str(link.index)], link.alive)
            deaths.add_metric([model, str(link.index)], link.deaths)
        retries = CounterMetricFamily(PREFIX + "request_retries", "request retries", labels=labels[:1])
        retries.add_metric([model], self._retries + self._prefillers.retries)
        return [*merged.values(), alive, deaths, retries]

    def shutdown(self) -> None:
        self._closed = True
        self._changed.set()
        for task in (*self._tasks, *self._behind.values()):
            task.cancel()

    async def _prefill(self, path: str, body: bytes | Json, tenant: int, keys: list[int]) -> None:
        """A prompt without keys is too short to fill a block."""
        if keys and self._prefillers.links:
            await self._prefillers.prefill(path, body, tenant, keys)

    async def _choose(self, keys: list[int], attempt: int) -> Link:
        try:
            async with asyncio.timeout(REPLACEMENT_SECONDS):
                while not self._closed:
                    if loads := self._loads(self._decoders):
                        self._retries += attempt > 0
                        return self._links[self._router.choose(keys, loads)]
                    await self._changed.wait()
        except TimeoutError:
            pass
        raise self._failure(f"no replica has been alive for {REPLACEMENT_SECONDS} s; the log has the details")

    def _loads(self, links: Sequence[Link]) -> dict[int, int]:
        """Of those that may be given requests."""
        return {link.index: link.load for link in links if link.alive and link.index not in self._behind}

    def _fall_behind(self, link: Link) -> None:
        if task := self._behind.pop(link.index, None):
            task.cancel()
        if link.alive and self._standing:
            self._behind[link.index] = asyncio.create_task(self._catch_up(link))

    async def _catch_up(self, link: Link) -> None:
        """Cancelled if the replica dies."""
        while True:
            async with self._administering:
                answers = [await link.ask("administer", action, True) for action in self._standing.values()]
                if not (errors := [answer for answer in answers if isinstance(answer, ApiError)]):
                    del self._behind[link.index]
                    return self._wake_waiters()
            logger.error(
                "Replica %d gets no requests until it can follow the others: %r", link.index, str(errors[0])
            )
            await asyncio.sleep(_CATCH_UP_SECONDS)

    def _failure(self, reason: str) -> EngineDeadError:
        return EngineDeadError("the engine has shut down" if self._closed else reason)

    def _note_change(self, link: Link) -> None:
        if not link.alive:
            self._router.forget(link.index)
            self._prefillers.forget(link.index)
        elif link.deaths:
            logger.info("Replica %d has been replaced.", link.index)
        self._fall_behind(link)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class _Relay:
    """Passes a response on. A stream's headers go at once, and hold good for any later attempt."""

    def __init__(self, path: str, send: Send) -> None:
        self.has_begun = False
        self.has_output = False
        self._path, self._send = path, send
        self._num_events = 0
        # The start of this attempt's response and, unless it streams, the parts of its body so far.
        self._held: list[Message] = []

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._held = [message]
            if self._streams() and not self.has_begun:
                self.has_begun = True
                await self._send(message)
        elif self._streams():
            self.has_output |= bool(message["body"])
            self._num_events += message["body"].count(b"\n\n")
            await self._send(message)
        elif self.has_begun:
            # This attempt was refused, after an earlier one had begun the stream.
            await self.fail(message["outcome"].error)
        else:
            self._held.append(message)
            if not message.get("more_body"):
                for each in self._held:
                    await self._send(each)

    async def fail(self, error: ApiError) -> None:
        await fail_events(error, self._path, self._num_events, self._send)

    def _streams(self) -> bool:
        return dict(self._held[0]["headers"])[b"content-type"].startswith(b"text/event-stream")


def _keys_of(body: bytes, tenant: int) -> list[int]:
    try:
        return prefix_keys(parse_object(body, "the body"), tenant)
    except RequestError:
        return []  # The replica words the refusal.


async def _metrics_of(link: Link) -> list[Family]:
    """Empty for a replica that is dead or stuck, which must not hide the others."""
    with contextlib.suppress(ReplicaLostError, TimeoutError):
        async with asyncio.timeout(_METRICS_SECONDS):
            families = await link.ask("metrics")
            return [] if isinstance(families, ApiError) else families
    return []
