"""Carries out an engine's orders for the tiers, on threads of its own, while steps go on."""

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from kv.orders import Block, Lookup, Orders, Place, Report
from model_executor.transfer.blocks import Blocks
from model_executor.transfer.memory import MemoryConnector
from model_executor.transfer.tier import CHECKSUM_BYTES, Tier, Warnings, seal

logger = logging.getLogger(__name__)

# Where a tier is slower than the model, blocks wait in host memory up to this size, and are then left out.
_MOST_WAITING_BYTES = 1 << 30
_MOST_OPEN_ORDERS = 4096
_STORING, _FETCHING = "kv-store", "kv-fetch"


@dataclass(eq=False, slots=True)
class _Store:
    name: bytes
    place: Place
    # Of its orders.
    number: int
    after: Any
    record: bytearray | None = None


Placed = TypeVar("Placed", Block, _Store)


class Mover:
    """Tiers are asked in their order. The thread that steps never waits for one, unless it asks to."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        host: MemoryConnector | None,
        blocks: Blocks,
        fingerprint: Callable[[], bytes],
        suffix: bytes,
        audit: Callable[[], None] = lambda: None,
    ) -> None:
        """`host` is among the tiers. `suffix` follows each name, and stands for this rank.

        `audit` is called between steps, whenever blocks are about to be stored under the fingerprint.
        """
        self._audit = audit
        self.tiers, self._host, self._blocks, self._suffix = tiers, host, blocks, suffix
        self._take_fingerprint, self.fingerprint = fingerprint, fingerprint()
        self._storing = futures.ThreadPoolExecutor(1, _STORING)
        self._looking, self._loading = (futures.ThreadPoolExecutor(1, _FETCHING) for _ in range(2))
        # Held while blocks are read from the pools, and while they are written to them.
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._unread: dict[Place, _Store] = {}
        self._waiting_bytes = 0
        self._open_stores: deque[tuple[int, futures.Future[None]]] = deque()
        # The answers so far of the jobs that are open, and of those that have ended and are not reported.
        self._jobs: dict[int, list[bool]] = {}
        self._done: dict[int, list[bool]] = {}
        self._ended = threading.Condition()
        # Whether a command has changed the pools or the weights since the engine last began.
        self._is_spoilt = False
        # How often host memory has been emptied. Stores from before that must not fill it again.
        self._era, self._emptying = 0, threading.Lock()
        self._warnings = Warnings()

    def begin(self) -> bytes:
        self._let_go()
        self._done.clear()
        # The next manager numbers its orders from 0.
        self._open_stores = deque((-1, future) for _, future in self._open_stores)
        self._empty_host()
        if self._is_spoilt:
            self.fingerprint, self._is_spoilt = self._take_fingerprint(), False
        return self.fingerprint

    @contextlib.contextmanager
    def standing_back(self) -> Iterator[None]:
        """For a command that spoils the cache, unless it is refused."""
        self._let_go()
        was_spoilt, self._is_spoilt = self._is_spoilt, True
        try:
            yield
        except ValueError:
            self._is_spoilt = was_spoilt
            raise
        self._empty_host()

    def exchange(self, orders: Orders) -> Report:
        after = self._blocks.mark() if orders.stores or orders.loads else None
        if orders.stores and not self._is_spoilt:
            self._audit()
            self._queue_stores(orders, after)
        self._rescue(orders.reused)
        if orders.discards:
            self._open_stores.append(
                (orders.number, self._submit(self._storing, self._discard, orders.discards))
            )
        for job_id, lookup in orders.lookups.items():
            self._start(job_id, len(lookup.names), self._looking, self._look_up, lookup)
        for job_id, blocks in orders.loads.items():
            self._start(job_id, len(blocks), self._loading, self._load, blocks, after)
        self._cancel(list(self._jobs) if self._is_stuck(_FETCHING) else orders.cancelled)
        if orders.lets_go:
            self._let_go()
        if orders.finishes_stores:
            self._finish_stores()
        while self._open_stores and self._open_stores[0][1].done():
            self._open_stores.popleft()
        with self._ended:
            self._ended.wait_for(lambda: self._done or not self._jobs, orders.patience)
            done, self._done = self._done, {}
        oldest_open = self._open_stores[0][0] if self._open_stores else orders.number + 1
        return Report(done, oldest_open, self._host.take_changes() if self._host else [])

    def close(self) -> None:
        self._finish_stores()
        self._let_go()
        for threads in (self._storing, self._looking, self._loading):
            threads.shutdown(wait=False, cancel_futures=True)
        for tier in self.tiers:
            tier.connector.close()

    def _empty_host(self) -> None:
        if self._host:
            with self._emptying:
                self._era += 1
                self._host.close()

    def _is_stuck(self, thread_name: str) -> bool:
        return any(tier.is_stuck(thread_name) for tier in self.tiers)

    def _submit(
        self, threads: futures.Executor, work: Callable[..., None], *arguments: Any
    ) -> futures.Future[None]:
        def run() -> None:
            try:
                work(*arguments)
            except Exception:
                logger.exception("Blocks of the KV cache could not be copied, and will be computed again.")

        try:
            return threads.submit(run)
        except RuntimeError:  # The main thread has ended, and Python has stopped all executors.
            run()
            done = futures.Future[None]()
            done.set_result(None)
            return done

    def _batches(self, items: Sequence[Placed]) -> Iterator[tuple[int, list[Placed]]]:
        """Each of one pool."""
        for pool, size in enumerate(self._blocks.sizes):
            own, count = (
                [each for each in items if each.place[0] == pool],
                self._blocks.batch_bytes // max(size, 1) or 1,
            )
            yield from ((pool, own[first : first + count]) for first in range(0, len(own), count))

    def _queue_stores(self, orders: Orders, after: Any) -> None:
        if len(self._open_stores) >= _MOST_OPEN_ORDERS:
            self._warn_of_backlog()
            return
        stores = []
        for name, place in orders.stores:
            if place not in self._unread:
                stores.append(_Store(name + self._suffix, place, orders.number, after))
                self._unread[place] = stores[-1]
        self._open_stores.append((orders.number, self._submit(self._storing, self._store, stores, self._era)))

    def _store(self, stores: list[_Store], era: int) -> None:
        tiers = [tier for tier in self.tiers if tier.stores]
        for pool, batch in self._batches(stores):
            has = [tier.contains([each.name for each in batch]) for tier in tiers]
            lacking = [each for each, *found in zip(batch, *has, strict=True) if not all(found)]
            with self._reading:
                self._waiting_bytes -= sum(len(each.record or b"") for each in batch)
                unread = [each for each in batch if self._unread.get(each.place) is each]
                try:
                    self._read(pool, [each for each in unread if each in lacking])
                finally:
                    for each in unread:
                        del self._unread[each.place]
            records = {each.name: each.record for each in lacking if each.record}
            for name, record in records.items():
                seal(name, record)
            for tier, found in zip(tiers, has, strict=True):
                names = (each.name for each, is_there in zip(batch, found, strict=True) if not is_there)
                if new := {name: records[name] for name in names if name in records}:
                    is_host = tier.connector is self._host
                    with self._emptying if is_host else contextlib.nullcontext():
                        if era == self._era or not is_host:
                            tier.store(new)
            for each in batch:
                each.record = None

    def _read(self, pool: int, stores: list[_Store]) -> None:
        if stores:
            block_ids = [each.place[1] for each in stores]
            records = self._blocks.read(pool, block_ids, stores[-1].after, CHECKSUM_BYTES)
            for each, record in zip(stores, records, strict=True):
                each.record = record

    def _rescue(self, places: Sequence[Place]) -> None:
        """Reads those that a store has yet to, as they are about to be overwritten."""
        if not any(place in self._unread for place in places):
            return
        with self._reading:
            stores = [self._unread.pop(place) for place in places if place in self._unread]
            # Oldest first, so that each batch waits for its last one's steps.
            for pool, batch in self._batches(sorted(stores, key=lambda each: each.number)):
                if self._waiting_bytes > _MOST_WAITING_BYTES:
                    self._warn_of_backlog()
                    break
                self._read(pool, batch)
                self._waiting_bytes += sum(len(each.record or b"") for each in batch)

    def _warn_of_backlog(self) -> None:
        self._warnings.give("Blocks are computed faster than they can be stored, so some are left out.")

    def _finish_stores(self) -> None:
        last = [future for _, future in self._open_stores][-1:]
        while futures.wait(last, 0.1).not_done and not self._is_stuck(_STORING):
            pass

    def _discard(self, names: list[bytes]) -> None:
        for tier in self.tiers:
            tier.remove([name + self._suffix for name in names])

    def _start(
        self, job_id: int, size: int, threads: futures.Executor, work: Callable[..., None], *arguments: Any
    ) -> None:
        found = self._jobs[job_id] = [False] * size

        def run() -> None:
            try:
                work(job_id, found, *arguments)
            finally:
                self._end(job_id)

        self._submit(threads, run)

    def _end(self, job_id: int) -> None:
        with self._ended:
            if job_id in self._jobs:
                self._done[job_id] = self._jobs.pop(job_id)[:]
                self._ended.notify()

    def _cancel(self, job_ids: Sequence[int]) -> None:
        for job_id in job_ids:
            with self._writing:
                self._end(job_id)

    def _let_go(self) -> None:
        self._cancel(list(self._jobs))
        self._rescue(list(self._unread))

    def _look_up(self, job_id: int, found: list[bool], lookup: Lookup) -> None:
        required = range(lookup.num_required)
        # The end first, so that the start of a prefix counts as used last.
        for indices in (required, range(len(found) - 1, len(required) - 1, -1)):
            for tier in self.tiers:
                missing = [index for index in indices if not found[index]]
                if missing and tier.loads and job_id in self._jobs:
                    names = [lookup.names[index] + self._suffix for index in missing]
                    for index in itertools.compress(missing, tier.contains(names)):
                        found[index] = True
            if not all(found[: len(required)]):
                return

    def _load(self, job_id: int, found: list[bool], blocks: list[Block], after: Any) -> None:
        index_of = {block: index for index, block in enumerate(blocks)}
        for pool, batch in self._batches(blocks):
            missing = {block.name + self._suffix: block for block in batch}
            for tier in self.tiers:
                if not (missing and tier.loads and job_id in self._jobs):
                    continue
                records = tier.load(list(missing), self._blocks.sizes[pool] + CHECKSUM_BYTES)
                loaded = [missing.pop(name) for name in records]
                with self._writing:
                    if loaded and job_id in self._jobs:
                        self._blocks.write(
                            pool, [each.place[1] for each in loaded], [*records.values()], after
                        )
                        for each in loaded:
                            found[index_of[each]] = True
