"""Links an engine's prefix cache to the tiers under it, and to those who follow its changes."""

import atexit
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from compiled_llm.config.engine import EngineConfig
from compiled_llm.engine.metrics import ExternalStats, Stats
from compiled_llm.engine.output_processor import Listener, OutputProcessor
from compiled_llm.engine.request import Request
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.requests.outputs import RequestOutput
from kv.block_manager import BlockManager
from kv.events import NO_ADAPTER, AdapterLabel, Event
from kv.orders import Orders, Report
from kv.tiered import TieredBlockManager
from kv.watched import WatchedBlockManager
from model_executor.control import Runner
from model_executor.transfer.commands import BeginTransfers, Exchange, GetFingerprint

logger = logging.getLogger(__name__)

Watcher = Callable[[list[Event]], None]


class _RunnerTiers:
    def __init__(self, config: EngineConfig, runner: Runner, stats: Stats) -> None:
        cache, transfer = config.cache_config, config.kv_transfer_config
        self.stores = cache.offloads or bool(transfer and transfer.produces)
        self.loads = cache.offloads or bool(transfer and transfer.consumes)
        self._runner, self._stats = runner, ExternalStats()
        stats.external = self._stats
        # Ranks answer only after the steps that they have been sent, so waiting would empty a pipeline.
        self._post = getattr(getattr(runner, "target", runner), "post", None)
        self._posted: deque[Future[list[list[Report]]]] = deque()
        self.answers_at_once = config.parallel_config.pipeline_parallel_size == 1
        if cache.kv_offloading_dir or transfer:
            fingerprint = runner.control(GetFingerprint()).hex()[:16]
            logger.info("Blocks are shared with engines whose fingerprint is %s.", fingerprint)

    def begin(self) -> bytes:
        self._posted.clear()
        return self._runner.control(BeginTransfers())

    def exchange(self, orders: Orders) -> list[list[Report]]:
        command = Exchange(orders)
        if self._post is None:
            return [self._runner.control(command)]
        self._posted.append(self._post(command))
        waits, rounds = orders.patience or orders.lets_go or orders.finishes_stores, []
        while self._posted and (waits or self._posted[0].done()):
            rounds.append(command.merge(self._posted.popleft().result()))
        return rounds

    def count(self, queried_tokens: int, loaded_tokens: int) -> None:
        self._stats.queries += queried_tokens
        self._stats.hits += loaded_tokens

    def finish_stores(self) -> None:
        with contextlib.suppress(RuntimeError):  # The ranks are gone.
            self.exchange(Orders(0, finishes_stores=True))


class CacheLinks:
    """An engine has none unless it needs one, so that its steps pay nothing otherwise."""

    def __init__(self, config: EngineConfig, runner: Runner, stats: Stats, outputs: OutputProcessor) -> None:
        self._runner, self._outputs, self._transfer = runner, outputs, config.kv_transfer_config
        self._tiers = _RunnerTiers(config, runner, stats) if config.runner_config().has_tiers else None
        # Beside the publisher. It is told from the next manager on.
        self.watcher: Watcher | None = None
        self._publisher = None
        if (events := config.kv_events_config) and events.publishes:
            from compiled_llm.engine.event_publisher import EventPublisher  # Imports ZeroMQ.

            rank = events.data_parallel_rank
            self._publisher = EventPublisher(
                events, config.parallel_config.replicas.start if rank is None else rank
            )
        # Ranks are killed when the engine closes or the program ends.
        self._flushes = self._tiers is not None and not config.parallel_config.in_process
        if self._tiers and self._flushes:
            atexit.register(self._tiers.finish_stores)

    @staticmethod
    def are_needed(config: EngineConfig) -> bool:
        events = config.kv_events_config
        return config.runner_config().has_tiers or bool(events and events.publishes)

    def new_blocks(self) -> BlockManager:
        pools, adapter_of = self._runner.pools, self._adapter_of if self._publisher or self.watcher else None
        self._blocks = (
            TieredBlockManager(pools, adapter_of, self._tiers)
            if self._tiers
            else WatchedBlockManager(pools, adapter_of)
        )
        return self._blocks

    def exchange(self, scheduler: Scheduler, is_idle: bool = False) -> None:
        """After each change, and between scheduling a step and submitting it."""
        if isinstance(self._blocks, TieredBlockManager):
            for job_id in self._blocks.exchange(is_idle):
                scheduler.resume(job_id)

    def publish(self) -> None:
        if (journal := self._blocks.journal) and journal.events:
            events = journal.take()
            if self._publisher:
                self._publisher.publish(events)
            if self.watcher:
                self.watcher(events)

    def handing_over(self, request: Request, listener: Listener) -> Listener:
        """A request that is computed for another engine ends only once that can find its blocks."""
        transfer = self._transfer
        wants_one_token = request.completions[0].sequence.rules.max_tokens == 1
        if not (transfer and transfer.produces and (wants_one_token or not transfer.consumes)):
            return listener

        def tell(output: RequestOutput) -> None:
            if output.finished and output.outputs[0].finish_reason != "abort":
                assert isinstance(self._blocks, TieredBlockManager)
                self._blocks.finish_stores()
            listener(output)

        return tell

    def let_go(self) -> None:
        if isinstance(self._blocks, TieredBlockManager):
            self._blocks.let_go()

    def close(self) -> None:
        if self._tiers and self._flushes:
            atexit.unregister(self._tiers.finish_stores)
            self._tiers.finish_stores()
        if self._publisher:
            self._publisher.close()
        self._publisher = None

    def _adapter_of(self, sequence_id: int) -> AdapterLabel:
        held = self._outputs.request_of(sequence_id).adapter
        return (int(held.request.adapter_id), held.request.name) if held else NO_ADAPTER
