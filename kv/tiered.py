"""A block manager with tiers under its prefix cache: host memory, a folder, or another engine.

A block is stored once it is full. No reference is held for that: if the block is handed out again before it
has been read, the runner is told, and reads it then.

A sequence that misses the prefix cache waits for a lookup, and then for a load. That puts the blocks into the
prefix cache, where its admission finds them like any others.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kv.block_manager import ComingPrefix
from kv.events import NO_ADAPTER, ON_HOST, AdapterLabel
from kv.orders import Block, Lookup, Orders, Place, Report, block_name, hash_and_group
from kv.prefix_cache import BlockKey, BlockKeys
from kv.specs import PoolSize
from kv.watched import Shelf, WatchedBlockManager

# For all lookups of one step. A miss that is known by then delays its sequence by no step.
_LOOKUP_SECONDS = 0.002
# With nothing to run, a step waits so long for a job rather than spin.
_IDLE_SECONDS = 0.02
# An exchange is a round trip to every rank, so the blocks that decoding fills are sent together.
_STORE_INTERVAL_SECONDS = 0.1
# The id of a job is negative, so that it can stand where a sequence's does.
_job_ids = itertools.count(-1, -1)


class Tiers(Protocol):
    stores: bool
    loads: bool
    # False if an answer waits for steps that are in flight.
    answers_at_once: bool

    def begin(self) -> bytes:
        """Ends all that an earlier manager has ordered. Returns the fingerprint of the model."""

    def exchange(self, orders: Orders) -> list[list[Report]]:
        """The ranks' reports for each exchange that has been answered since the last call.

        That includes this one if the orders have patience, let go or finish stores.
        """

    def count(self, queried_tokens: int, loaded_tokens: int) -> None: ...


class _Wanted(NamedTuple):
    shelf: Shelf
    # Of the block in its sequence.
    position: int


@dataclass(slots=True)
class _Inquiry:
    """What a sequence has asked of the tiers, which may take several lookups."""

    # The metrics have counted its blocks from this one on.
    first_queried: int
    # Whether the tiers have each block.
    answers: dict[_Wanted, bool] = field(default_factory=dict)


@dataclass(slots=True)
class _Job:
    # None once the sequence has ended.
    sequence_id: int | None
    keys: BlockKeys
    wanted: list[_Wanted]
    # The rest is a load's. It fills `block_ids`, and keeps the cached blocks before them from eviction.
    block_ids: list[int] = field(default_factory=list)
    held: list[tuple[Shelf, int]] = field(default_factory=list)
    span: range = range(0)
    adapter: AdapterLabel = NO_ADAPTER
    answers: list[list[bool]] = field(default_factory=list)


class TieredBlockManager(WatchedBlockManager):
    def __init__(
        self, sizes: Sequence[PoolSize], adapter_of: Callable[[int], AdapterLabel] | None, tiers: Tiers
    ) -> None:
        super().__init__(sizes, adapter_of)
        self._tiers, self._orders, self._fingerprint = tiers, Orders(0), b""
        self._jobs: dict[int, _Job] = {}
        self._ended_jobs: list[int] = []
        # By sequence id, until it is admitted.
        self._inquiries: dict[int, _Inquiry] = {}
        # The number of the last orders that stored each place, and of the oldest that are still open.
        self._stored_by: dict[Place, int] = {}
        self._oldest_open = 0
        self._stores_due, self._patience = -math.inf, _LOOKUP_SECONDS

    def exchange(self, is_idle: bool = False) -> list[int]:
        """Must come between scheduling a step and running it. Returns the jobs that have ended."""
        orders, self._patience = self._orders, _LOOKUP_SECONDS
        if self._jobs or orders.reused or orders.discards or (orders.stores and self._are_stores_due()):
            self._send(_IDLE_SECONDS if is_idle and self._jobs and not self._ended_jobs else 0)
        ended, self._ended_jobs = self._ended_jobs, []
        return ended

    def finish_stores(self) -> None:
        self._orders.finishes_stores = True
        self._send()

    def let_go(self) -> None:
        """Until the next exchange, the tiers neither read nor write the pools."""
        self._orders.lets_go = True
        self._send()

    def confirm(self, sequence_id: int, token_ids: Sequence[int], num_written: int) -> None:
        holding = self._holdings[sequence_id]
        first = holding.num_hashed
        super().confirm(sequence_id, token_ids, num_written)
        if holding.keys is not None and holding.num_hashed > first:
            new = range(first, holding.num_hashed)
            self._store(self._shelves[: len(self._groups)], holding.keys[new.start : new.stop])
            # Decoding takes a snapshot at every block. Only the last is stored, when the sequence is freed.
            if holding.recurrence:
                ends = (length // self.block_size - 1 for length in holding.recurrence.wanted)
                self._store(self._shelves[-1:], [holding.keys[index] for index in ends if index in new])

    def withdraw(self, sequence_id: int) -> None:
        keys = self._holdings[sequence_id].keys or ()
        self._orders.discards += (self._name(shelf, key) for shelf in self._shelves for key in keys)
        super().withdraw(sequence_id)

    def free(self, sequence_id: int) -> None:
        """All blocks are offered again, the first one last, or a tier would evict a prefix that is in use."""
        holding = self._holdings[sequence_id]
        self._store(self._shelves, (holding.keys or [])[: holding.num_hashed][::-1])
        self._stores_due = -math.inf
        super().free(sequence_id)

    def abandon(self, sequence_id: int) -> None:
        self._inquiries.pop(sequence_id, None)
        for job_id, job in self._jobs.items():
            if job.sequence_id == sequence_id:
                job.sequence_id = None
                self._orders.cancelled.append(job_id)

    def _fetch(self, sequence_id: int, keys: BlockKeys, cached: int, most: int) -> ComingPrefix | None:
        self._begin()
        if cached < most and self._tiers.loads:
            inquiry = self._inquiries.setdefault(sequence_id, _Inquiry(most))
            if cached < inquiry.first_queried:
                self._tiers.count((inquiry.first_queried - cached) * self.block_size, 0)
                inquiry.first_queried = cached
            answers = inquiry.answers
            # Blocks that were in the cache at an earlier lookup may have been evicted while it waited.
            unknown = [each for each in self._missing(keys, cached, most) if each not in answers]
            if unknown and (job_id := self._look_up(sequence_id, keys, unknown, cached)):
                return ComingPrefix(job_id, 0)
            found = set(itertools.compress(answers, answers.values()))
            count = self._longest_prefix(keys, most, found) if found else 0
            if count > cached and (coming := self._load(sequence_id, keys, range(cached, count))):
                return coming
        self._inquiries.pop(sequence_id, None)
        return None

    def _removed(self, shelf: Shelf, key: BlockKey, block_id: int) -> None:
        super()._removed(shelf, key, block_id)
        if self._stored_by.pop(place := (shelf.pool_number, block_id), -math.inf) >= self._oldest_open:
            self._orders.reused.append(place)

    def _begin(self) -> None:
        """Before the first block is written. When the manager is made, the engine may have no weights."""
        self._fingerprint = self._fingerprint or self._tiers.begin()

    def _name(self, shelf: Shelf, key: BlockKey) -> bytes:
        return block_name(self._fingerprint, shelf.number, key)

    def _are_stores_due(self) -> bool:
        return time.monotonic() >= self._stores_due

    def _store(self, shelves: Sequence[Shelf], keys: Iterable[BlockKey]) -> None:
        for key, shelf in itertools.product(keys, shelves) if self._tiers.stores else ():
            if (block_id := shelf.find(key)) is not None:
                self._stored_by[shelf.pool_number, block_id] = self._orders.number
                self._orders.stores.append(Block(self._name(shelf, key), (shelf.pool_number, block_id)))

    def _missing(self, keys: BlockKeys, cached: int, most: int) -> list[_Wanted]:
        return [
            _Wanted(shelf, index)
            for shelf in self._shelves
            for index in range(self._first_needed(shelf, cached + 1), most)
            if shelf.find(keys[index]) is None
        ]

    def _look_up(self, sequence_id: int, keys: BlockKeys, wanted: list[_Wanted], cached: int) -> int | None:
        """Returns the job's id unless it has ended already."""

        def is_required(each: _Wanted) -> bool:
            return each.position <= cached and each.shelf.reach is not None and not each.shelf.reach.span

        wanted.sort(key=is_required, reverse=True)
        names = [self._name(shelf, keys[index]) for shelf, index in wanted]
        job_id, start = next(_job_ids), time.monotonic()
        self._jobs[job_id] = _Job(sequence_id, keys, wanted)
        self._orders.lookups[job_id] = Lookup(names, sum(map(is_required, wanted)))
        if self._patience > 0 and self._tiers.answers_at_once:
            self._send(self._patience)
            self._patience -= time.monotonic() - start
        return job_id if job_id in self._jobs else None

    def _first_needed(self, shelf: Shelf, count: int) -> int:
        """The first block that a sequence needs of this shelf, to go on after so many."""
        if shelf.reach is None:
            return count - 1
        return shelf.reach.first_visible(count * self.block_size) // self.block_size

    def _longest_prefix(self, keys: BlockKeys, most: int, found: set[_Wanted]) -> int:
        longest, last_missing = 0, dict.fromkeys(self._shelves, -1)
        for index in range(most):
            for shelf in self._shelves:
                if (shelf, index) not in found and shelf.find(keys[index]) is None:
                    last_missing[shelf] = index
            if all(missing < self._first_needed(shelf, index + 1) for shelf, missing in last_missing.items()):
                longest = index + 1
        return longest

    def _load(self, sequence_id: int, keys: BlockKeys, span: range) -> ComingPrefix | None:
        job = _Job(sequence_id, keys, [], span=span, adapter=self._adapter_of(sequence_id))
        for shelf in self._shelves:
            for index in range(self._first_needed(shelf, span.stop), span.stop):
                if (block_id := shelf.find(keys[index])) is None:
                    job.wanted.append(_Wanted(shelf, index))
                else:
                    job.held.append((shelf, block_id))
        for pool in self.pools:
            revived = sum(shelf.pool is pool and not pool.ref_count(block_id) for shelf, block_id in job.held)
            if revived + sum(shelf.pool is pool for shelf, _ in job.wanted) > pool.num_free:
                return None
        for shelf, block_id in job.held:
            shelf.pool.share(block_id)
        job.block_ids = [shelf.pool.allocate() for shelf, _ in job.wanted]
        job_id = next(_job_ids)
        self._jobs[job_id] = job
        self._orders.loads[job_id] = [
            Block(self._name(shelf, keys[index]), (shelf.pool_number, block_id))
            for (shelf, index), block_id in zip(job.wanted, job.block_ids, strict=True)
        ]
        self._coming.update(dict.fromkeys(keys[span.start : span.stop], job_id))
        return ComingPrefix(job_id, 0)

    def _send(self, patience: float = 0) -> None:
        self._begin()
        orders, self._orders = self._orders, Orders(self._orders.number + 1)
        orders.patience = patience
        if orders.stores:
            self._stores_due = time.monotonic() + _STORE_INTERVAL_SECONDS
        for reports in self._tiers.exchange(orders):
            self._take_in(reports)

    def _take_in(self, reports: list[Report]) -> None:
        self._oldest_open = min(report.oldest_open for report in reports)
        for name, is_added in reports[0].host_changes if self.journal else ():
            self._note_host_change(name, is_added)
        for job_id, answer in itertools.chain(*(report.done.items() for report in reports)):
            job = self._jobs[job_id]
            job.answers.append(answer)
            if len(job.answers) == len(reports):
                self._end(job_id, [all(each) for each in zip(*job.answers, strict=True)])

    def _note_host_change(self, name: bytes, is_added: bool) -> None:
        assert self.journal is not None
        hashed, group = hash_and_group(name)
        if is_added:
            self.journal.stored_on_host(group, hashed)
        else:
            self.journal.removed(group, hashed, ON_HOST)

    def _end(self, job_id: int, found: list[bool]) -> None:
        job = self._jobs.pop(job_id)
        self._ended_jobs.append(job_id)
        if job.sequence_id is not None:
            # What has been loaded is loaded again if it is evicted before the sequence's turn.
            self._inquiries[job.sequence_id].answers.update(zip(job.wanted, found, strict=True))
        if not job.span:
            return
        self._adapter, keys = job.adapter, job.keys
        filled = list(zip(job.wanted, job.block_ids, strict=True))
        for (shelf, index), block_id in itertools.compress(filled, found):
            shelf.pool.prefix_cache.add(shelf.entry(keys[index]), block_id)
        # The tail goes first, and so is evicted first.
        for shelf, block_id in reversed([*job.held, *((each.shelf, block_id) for each, block_id in filled)]):
            shelf.pool.release(block_id)
        self._no_longer_coming(job_id, keys[job.span.start : job.span.stop])
        if not self._groups:
            self._remember(keys[: job.span.stop])
        gained = self._longest_prefix(keys, job.span.stop, set()) - job.span.start
        self._tiers.count(0, max(gained, 0) * self.block_size)
