"""The API for asyncio programs."""

import asyncio
import dataclasses
import logging
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from compilation.report import CompileReport
from compiled_llm.api.arrivals import Arrivals
from compiled_llm.api.pooling_call import PoolingCall
from compiled_llm.api.startup import start_engine
from compiled_llm.api.step_thread import EngineDeadError, OutputStream, StepThread
from compiled_llm.config import forks
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.server import FrontendConfig
from compiled_llm.engine.adapters import Adapters
from compiled_llm.engine.cache_links import Watcher
from compiled_llm.engine.metrics import Metric
from compiled_llm.engine.readiness import Mode, NamedTensors, as_level, as_source, as_tags, as_weights, waits
from compiled_llm.engine.request import Request
from compiled_llm.engine.request_factory import RequestFactory
from compiled_llm.requests.inputs import Prompt, RequestError
from compiled_llm.requests.lora_request import LoRARequest
from compiled_llm.requests.outputs import CompletionOutput, RequestOutput
from compiled_llm.requests.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
)
from compiled_llm.requests.sampling_params import RequestOutputKind, SamplingParams
from compiled_llm.tokenizer import HUGE_TEXT
from model_executor.control import (
    Command,
    GetCompileReport,
    ReloadWeights,
    Sleep,
    StartProfile,
    StopProfile,
    T,
    UpdateWeights,
    WakeUp,
)

logger = logging.getLogger(__name__)

_GRAMMARS_AT_ONCE = _IMAGE_REQUESTS_AT_ONCE = 16


@dataclasses.dataclass(slots=True)
class _Call:
    """A call of `generate`. It can be aborted while its prompt is tokenized, before it has a stream."""

    stream: OutputStream | None = None
    aborted: bool = False


class AsyncLLM:
    """An engine that steps on its own thread, and batches the requests of all callers."""

    def __init__(self, args: EngineArgs) -> None:
        has_frontend = FrontendConfig in args.extra_configs
        self._logs_requests = has_frontend and args.build(FrontendConfig).enable_log_requests
        self._thread = StepThread(lambda: start_engine(args))
        self._engine = self._thread.engine
        self.adapters = Adapters(self._engine.config, self._control_at_once)
        self._calls: dict[str, _Call] = {}
        self._arrivals = Arrivals()
        # Huge texts take turns in the tokenizer. Waiting there, they would hold every shared thread.
        self._huge_texts = ThreadPoolExecutor(1, "huge-texts")
        # So would requests that wait for a grammar to compile.
        self._grammars = ThreadPoolExecutor(_GRAMMARS_AT_ONCE, "grammars")
        # And those that wait for an image to be fetched or decoded.
        self._images = ThreadPoolExecutor(_IMAGE_REQUESTS_AT_ONCE, "images")

    @classmethod
    def from_engine_args(cls, args: EngineArgs) -> Self:
        return cls(args)

    @property
    def max_new_tokens(self) -> int | None:
        """The limit in the model's generation_config.json, if there is one."""
        return self._engine.max_new_tokens

    @property
    def config(self) -> EngineConfig:
        return self._engine.config

    @property
    def requests(self) -> RequestFactory:
        """Makes requests for `submit`, on any thread."""
        return self._engine.requests

    @property
    def errored(self) -> bool:
        return self._thread.failed or self._engine.runner.failure is not None

    def executor_for(
        self, is_huge: bool, has_grammar: bool, has_images: bool = False
    ) -> ThreadPoolExecutor | None:
        """Where to make a request. None is the event loop's own."""
        if has_images and self.requests.images:
            return self._images
        return self._huge_texts if is_huge else self._grammars if has_grammar else None

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as the `output_kind` says. Closing or cancelling it aborts the request."""
        self._thread.require_running()
        params = self._engine.default_params if sampling_params is None else sampling_params
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._calls:
            raise RequestError(f"request_id {request_id!r} is in use by an unfinished request")
        call = self._calls[request_id] = _Call()
        try:
            text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
            is_huge = isinstance(text, str) and len(text) > HUGE_TEXT
            has_grammar = getattr(params, "structured_outputs", None) is not None
            has_images = isinstance(prompt, dict) and "multi_modal_data" in prompt
            executor = self.executor_for(is_huge, has_grammar, has_images)
            with self._arrivals.arriving(is_change=False) as its_turn:
                request = await asyncio.get_running_loop().run_in_executor(
                    executor, self._create_request, prompt, params, priority, lora_request
                )
                await its_turn()
                kind = params.output_kind
                call.stream = self.submit(request_id, [request], kind is not RequestOutputKind.FINAL_ONLY)
            if call.aborted:
                call.stream.abort()
            so_far: dict[int, CompletionOutput] = {}
            async for outputs in call.stream:
                for output in outputs:
                    output.request_id = request_id
                    if kind is RequestOutputKind.CUMULATIVE:
                        so_far |= {new.index: _joined(so_far.get(new.index), new) for new in output.outputs}
                        output.outputs = [so_far[index] for index in sorted(so_far)]
                    yield output
        finally:
            del self._calls[request_id]
            if call.stream is not None:
                call.stream.abort()

    async def embed(
        self, prompts: Prompt | Sequence[Prompt], **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """As `CompiledLLM.embed`. Cancelling it aborts its requests."""
        return await self._pool(PoolingCall("embed", [prompts], options))

    async def classify(
        self, prompts: Prompt | Sequence[Prompt], **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """As `CompiledLLM.classify`. Cancelling it aborts its requests."""
        return await self._pool(PoolingCall("classify", [prompts], options))

    async def score(
        self, queries: Prompt | Sequence[Prompt], documents: Prompt | Sequence[Prompt], **options: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """As `CompiledLLM.score`. Cancelling it aborts its requests."""
        return await self._pool(PoolingCall("score", [queries, documents], options))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request's last output has the finish reason "abort". One that has ended is left alone."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if call := self._calls.get(each):
                call.aborted = True
                if call.stream is not None:
                    call.stream.abort()

    def submit(self, name: str, requests: list[Request], streams: bool) -> OutputStream:
        """Starts requests in the same step. The caller must read the stream to its end, or abort it."""
        if self._logs_requests:
            for request in requests:
                logger.info("Request %r: %r", name, request.prompt or request.prompt_token_ids)
        return self._thread.submit(requests, streams)

    async def check_health(self) -> None:
        if (reason := self._thread.end or self._engine.runner.failure) is not None:
            raise EngineDeadError(reason)

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.default_params.clone()

    def get_metrics(self) -> list[Metric]:
        return self._engine.metrics()

    def compile_report(self) -> CompileReport:
        return self._engine.runner.control(GetCompileReport())

    async def control(self, command: Command[T], mode: Mode = "abort") -> T:
        """Runs a command of `model_executor.control` in its turn. With "wait", earlier requests end first."""
        return await self._in_turn(lambda: self._engine.control(command), waits(mode))

    async def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, once earlier requests have ended."""
        return await self._in_turn(self._engine.reset_prefix_cache, when_idle=True)

    async def watch_blocks(self, watcher: Watcher) -> None:
        """Empties the prefix cache, and tells of each change to it from then on, on the engine's thread."""
        await asyncio.wrap_future(self._thread.call(lambda: self._engine.watch_blocks(watcher)))

    async def start_profile(self) -> None:
        """Records the steps from here on. It needs `profiler_config`."""
        await self.control(StartProfile(self._engine.profile_folder))

    async def stop_profile(self) -> Path:
        """Writes the trace, and returns its file. No step runs meanwhile."""
        return await self.control(StopProfile())

    async def update_weights(self, named_tensors: NamedTensors, *, mode: Mode = "wait") -> None:
        """Replaces all weights or some, by Transformers' names, and clears the prefix cache.

        `mode` says whether unfinished requests finish first or are aborted. Later ones get the new weights.
        """
        await self.control(UpdateWeights(as_weights(named_tensors)), mode)

    async def reload_weights(
        self, path: str | os.PathLike[str] | None = None, *, mode: Mode = "wait"
    ) -> None:
        """As `update_weights`, from a checkpoint: by default the one that the engine was started on."""
        await self.control(ReloadWeights(as_source(path)), mode)

    async def sleep(self, level: int = 1, mode: Mode = "abort") -> None:
        """Level 1 gives back the cache's memory and moves the weights off a GPU. Level 2 drops them."""
        await self.control(Sleep(as_level(level)), mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Dropped weights are read from their checkpoint again; updated ones must be given again."""
        await self.control(WakeUp(as_tags(tags)))

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def shutdown(self) -> None:
        """Ends unfinished requests with an EngineDeadError, and gives back the engine's memory."""
        self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @forks.unsafe_to_fork()
    def _create_request(
        self, prompt: Prompt, params: SamplingParams, priority: int, lora_request: LoRARequest | None
    ) -> Request:
        return self.requests.create(prompt, params, priority, adapter=self.adapters.hold(lora_request))

    async def _pool(self, call: PoolingCall) -> list[Any]:
        self._thread.require_running()
        with self._arrivals.arriving(is_change=False) as its_turn:
            job = await asyncio.to_thread(call.make_job, self.requests, self.adapters)
            await its_turn()
            stream = self.submit(uuid.uuid4().hex, job.requests, streams=False)
        try:
            outputs = [output async for arrived in stream for output in arrived]
        finally:
            stream.abort()
        return job.read(outputs)

    async def _in_turn(self, change: Callable[[], T], when_idle: bool) -> T:
        self._thread.require_running()
        with self._arrivals.arriving(is_change=True) as its_turn:
            await its_turn()
            answer = self._thread.call_in_turn(change, when_idle)
        return await asyncio.wrap_future(answer)

    def _control_at_once(self, command: Command[T]) -> T:
        """For a request that is still arriving, which later commands wait for."""
        return self._thread.call(lambda: self._engine.control(command)).result()


def _joined(earlier: CompletionOutput | None, new: CompletionOutput) -> CompletionOutput:
    if earlier is None:
        return new
    return dataclasses.replace(
        new,
        text=earlier.text + new.text,
        token_ids=earlier.token_ids + new.token_ids,
        logprobs=None if new.logprobs is None else (earlier.logprobs or []) + new.logprobs,
    )
