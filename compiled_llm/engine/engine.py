"""The step loop: schedule, run, update."""

import contextlib
import functools
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from compiled_llm.config import forks
from compiled_llm.config.engine import PROFILER_EXAMPLE, EngineConfig
from compiled_llm.engine.cache_links import CacheLinks, Watcher
from compiled_llm.engine.generation_config import GenerationConfig
from compiled_llm.engine.late_sampling import LateSampling
from compiled_llm.engine.metrics import Load, Metric, Stats
from compiled_llm.engine.output_processor import Listener, OutputProcessor
from compiled_llm.engine.overlapped import OverlappedScheduler
from compiled_llm.engine.pipeline import PipelineScheduler
from compiled_llm.engine.readiness import Readiness
from compiled_llm.engine.request import Request
from compiled_llm.engine.request_factory import RequestFactory
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Call
from compiled_llm.requests.inputs import RequestError
from compiled_llm.tokenizer import Tokenizer
from kv.block_manager import BlockManager
from model_executor.control import Command, FinishProfiling, Runner, StartProfile, SubmittedStep, T
from model_executor.models.pooling.spec import PoolingSpec
from model_executor.step import ScheduledSequence, Step

if TYPE_CHECKING:
    from compiled_llm.images.reader import ImageReader

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        tokenizer: Tokenizer | None,
        generation: GenerationConfig,
        make_scheduler: Callable[[BlockManager, Stats], Scheduler] | None = None,
        pooling: PoolingSpec | None = None,
        images: "ImageReader | str" = "it reads only text",
    ) -> None:
        self.config = config
        self.runner = runner
        self.default_params = generation.default_params
        self.max_new_tokens = generation.max_new_tokens
        self.stats = Stats()
        eos_token_ids = set(generation.eos_token_ids)
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            eos_token_ids.add(tokenizer.eos_token_id)
        cache_tokens = int(min([sys.maxsize, *(pool.most_tokens for pool in runner.pools)]))
        self.requests = RequestFactory(
            config, tokenizer, eos_token_ids, runner.vocab_size, cache_tokens, pooling, images, runner.pools
        )

        self._make_scheduler = make_scheduler
        # The most steps in a pipeline at once. A scheduler that drafts needs each result first.
        self._depth = 1 if make_scheduler else config.parallel_config.pipeline_parallel_size
        self._pipeline: deque[tuple[Step, SubmittedStep]] = deque()
        self._outputs = OutputProcessor(self.stats)
        try:
            self._links = self._new_links() if CacheLinks.are_needed(config) else None
        except BaseException:
            runner.close()
            raise
        self._scheduler = self._new_scheduler()
        self._in_flight: tuple[Step, SubmittedStep] | None = None
        self._late = LateSampling()
        self._lock, self._turnstile = threading.RLock(), threading.RLock()
        self._changing = False
        # Sequences that cannot go on if an exception strikes now, and those of the last step that failed.
        self._in_doubt: list[ScheduledSequence] = []
        self._suspects: set[int] = set()
        self._to_abort: list[str] = []
        # Whether a command has spoilt the cache, and the requests have yet to be aborted.
        self._stale = False
        self._closed = self._left_behind = False
        forks.mend_in_child(self, Engine._mend_after_fork)
        self._readiness = Readiness()
        if config.observability_config.profiler_config.profile_from_start:
            self.control(StartProfile(self.profile_folder))

    @property
    def has_requests(self) -> bool:
        return self._outputs.has_requests

    @property
    def is_sleeping(self) -> bool:
        return bool(self._readiness.asleep)

    @property
    def profile_folder(self) -> Path:
        if (folder := self.config.observability_config.profiler_config.torch_profiler_dir) is None:
            raise ValueError(f"to profile, start the engine with profiler_config={PROFILER_EXAMPLE}")
        return Path(folder).absolute()

    def add(
        self, request: Request, listener: Listener, streams: bool = False, call: Call | None = None
    ) -> None:
        """`listener` gets the whole output at the end or, if the request streams, each new part of it.

        Calls share the engine fairly. Requests that name none count as one call.
        """
        for completion in request.completions:
            completion.sequence.call = call
        self._wait_in_line()
        with self._lock:
            self.require_ready()
            self._change(lambda: self._add(request, listener, streams))

    def require_ready(self) -> None:
        self._require_open()
        self._readiness.require()

    def step(self) -> None:
        self._require_own()
        self._wait_in_line()
        self._change(self._step)

    def abort(self, request_ids: Iterable[str]) -> None:
        """Ends those of the requests that have not ended yet."""
        self._to_abort += request_ids  # which a thread that is stepping sees at once
        with self._lock:
            # The garbage collector may close a stream in the middle of a step, which then does the rest.
            if not self._changing:
                self._change(lambda: None)

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached block. Does nothing, and returns False, while there are requests."""
        with self._lock:
            if self.has_requests:
                return False
            self._change(self._restart)
            return True

    def watch_blocks(self, watcher: Watcher) -> None:
        """Empties the prefix cache, and tells of each change to it from then on, on the thread that steps."""
        with self._lock:
            self._links = self._links or self._new_links()
            self._links.watcher = watcher
            self._change(self._restart)

    def control(self, command: Command[T], wait: bool = False) -> T:
        """Runs a command between two steps. With `wait`, first steps until every request has ended."""
        self._wait_in_line()
        with self._lock:
            self._require_open()
            while wait and self.has_requests:
                self._change(self._step)
            was_stale = self._stale
            self._stale |= command.ends_requests
            try:
                return self._readiness.track(command, self.runner.control)
            except ValueError:
                self._stale = was_stale
                raise
            finally:
                self._change(lambda: None)

    def metrics(self) -> list[Metric]:
        return self.stats.snapshot(
            self._load(), {"model_name": self.config.model_config.model, "engine": "0"}
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[Runner]:
        """Lends the runner, while no other thread steps."""
        with self._lock:
            self.require_ready()
            if self._links:
                self._change(self._links.let_go)
            yield self.runner

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = self._stale = True
            with contextlib.ExitStack() as stack:
                stack.callback(self.runner.close)
                stack.callback(self.requests.close)
                if self._links:
                    stack.callback(self._links.close)
                self._change(lambda: None)
                profiles = self.config.observability_config.profiler_config.profiler
                if profiles and self.runner.failure is None and not self.runner.control(FinishProfiling()):
                    logger.warning("No profile was written: call start_profile(), or set profile_from_start.")

    def _wait_in_line(self) -> None:
        """Locks are not fair: a thread that steps in a loop would take the lock back before another woke."""
        with self._turnstile, self._lock:
            pass

    def _mend_after_fork(self) -> None:
        """An idle engine that has all it needs in this process goes on. Any other is the parent's."""
        was_free = self._lock.acquire(blocking=False)
        self._lock, self._turnstile = threading.RLock(), threading.RLock()
        if not was_free:
            forks.spoil()
        is_local = self.config.parallel_config.in_process and self.config.device_config.device == "cpu"
        if not (was_free and is_local) or self.has_requests or self._links:
            self._closed = self._left_behind = True

    def _require_own(self) -> None:
        if self._left_behind:
            raise RuntimeError(forks.INHERITED)

    def _require_open(self) -> None:
        self._require_own()
        if self._closed:
            raise RequestError("this engine is closed")

    def _add(self, request: Request, listener: Listener, streams: bool) -> None:
        if not self.has_requests:
            self.stats.restart_log_interval()
        if self._links:
            listener = self._links.handing_over(request, listener)
        self._outputs.add(request, listener, streams)
        for completion in request.completions if self.runner.overlaps else ():
            self._late.watch(completion.sequence)
        self._scheduler.add(request.completions[0].sequence)

    def _step(self) -> None:
        label = self.runner.label
        with label("schedule"):
            step = self._scheduler.schedule()
            waiting = self._late.postpone(step)
            if self._links:
                self._links.exchange(
                    self._scheduler, is_idle=not (step.sequences or self._scheduler.num_running)
                )
        with self._suspecting(step):
            due = (step, self.runner.submit(step)) if step.sequences else None
            if self.runner.overlaps:
                # The device works on the new step while the host reads the one before.
                due, self._in_flight = self._in_flight, due
            elif self._depth > 1:
                due = self._oldest_if_due(due)
            result = due and due[1].result()
        if due and result:
            self._in_doubt = due[0].sequences
            with label("update"):
                advanced = self._scheduler.update(due[0], result)
            with label("detokenize"):
                self._outputs.process(advanced, result, self._scheduler)
            self._in_doubt = []
        if waiting:
            with self._suspecting(step):
                self._late.finish(step, waiting, self.runner, self._scheduler.blocks)
        if not self.config.observability_config.disable_log_stats:
            self.stats.log_if_due(self._load())

    def _oldest_if_due(self, new: tuple[Step, SubmittedStep] | None) -> tuple[Step, SubmittedStep] | None:
        """A pipeline's oldest step is waited for only once every stage has work, or there is no more."""
        if new:
            self._pipeline.append(new)
        has_room = new and len(self._pipeline) < self._depth
        return self._pipeline.popleft() if self._pipeline and not has_room else None

    @contextlib.contextmanager
    def _suspecting(self, step: Step) -> Iterator[None]:
        try:
            yield
        except Exception:
            # A sequence gets one more try, or one that breaks every step would break every later call.
            self._in_doubt = [item for item in step.sequences if item.sequence_id in self._suspects]
            self._suspects = {item.sequence_id for item in step.sequences}
            raise

    def _change(self, action: Callable[[], None]) -> None:
        """Runs everything that changes queues or blocks.

        Ctrl-C can strike between any two lines and leave them half updated. Rather than repair that, the
        engine starts from an empty pool, and computes the requests' tokens again.
        """
        with self._lock:
            try:
                if self._changing:  # A second interrupt cut the last recovery short.
                    self._restart()
                self._changing = True
                if self._stale:
                    self._outputs.abort_all(self._scheduler)
                    self._restart()
                    self._stale = False
                action()
                while self._to_abort:
                    self._outputs.abort(self._to_abort.pop(), self._scheduler)
                if self._links:
                    self._links.exchange(self._scheduler)
                    self._links.publish()
                self._changing = False
            except BaseException:
                self._changing = True
                self._restart()
                self._changing = False
                raise

    def _restart(self) -> None:
        self._scheduler, self._in_flight = self._new_scheduler(), None
        self._pipeline.clear()
        self._outputs.requeue(self._scheduler, {item.sequence_id for item in self._in_doubt})
        self._in_doubt = []

    def _new_links(self) -> CacheLinks:
        return CacheLinks(self.config, self.runner, self.stats, self._outputs)

    def _new_scheduler(self) -> Scheduler:
        blocks = self._links.new_blocks() if self._links else BlockManager(self.runner.pools)
        if self._make_scheduler is not None:
            return self._make_scheduler(blocks, self.stats)
        limits = self.config.scheduler_config
        assert limits.max_num_seqs is not None and limits.max_num_batched_tokens is not None
        in_turn = Scheduler if self._depth == 1 else functools.partial(PipelineScheduler, self._depth)
        kind = OverlappedScheduler if self.runner.overlaps else in_turn
        return kind(
            blocks,
            self.stats,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.enable_chunked_prefill,
            self.config.lora_config.max_loras,
        )

    def _load(self) -> Load:
        scheduler = self._scheduler
        return Load(scheduler.num_running, scheduler.num_waiting, scheduler.blocks.usage)
