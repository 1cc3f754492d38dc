"""The offline API."""

import copy
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from compilation.errors import suggest
from compilation.progress import progress
from compilation.report import CompileReport
from compiled_llm.api.pooling_call import PoolingCall
from compiled_llm.api.startup import start_engine
from compiled_llm.chat.templates import Messages, load_template, render_conversation
from compiled_llm.config import forks
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.vllm_options import is_harmless
from compiled_llm.engine.adapters import Adapters
from compiled_llm.engine.engine import Engine
from compiled_llm.engine.metrics import Metric
from compiled_llm.engine.readiness import Mode, NamedTensors, as_level, as_source, as_tags, as_weights, waits
from compiled_llm.engine.request import Request
from compiled_llm.engine.sequence import Call
from compiled_llm.requests.inputs import Prompt, RequestError, TokensPrompt, as_prompt_list
from compiled_llm.requests.lora_request import LoRARequest
from compiled_llm.requests.outputs import RequestOutput
from compiled_llm.requests.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
)
from compiled_llm.requests.sampling_params import SamplingParams
from compiled_llm.verify.report import VerifyReport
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

Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Priorities = int | Sequence[int] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
# Arguments of vLLM's methods, which are accepted while they are empty.
_VLLM_ARGUMENTS = ("tokenization_kwargs", "guided_options_request", "prompt_adapter_request")


class CompiledLLM:
    """A model, loaded and compiled. `options` are those of `EngineArgs`."""

    def __init__(self, model: str, **options: Any) -> None:
        self._start(EngineArgs(model=model, **options))

    @classmethod
    def from_engine_args(cls, args: EngineArgs) -> Self:
        llm = cls.__new__(cls)
        llm._start(args)
        return llm

    @property
    def config(self) -> EngineConfig:
        return self._engine.config

    @property
    def engine(self) -> Engine:
        """For the commands, and tools that measure it."""
        return self._engine

    @forks.unsafe_to_fork()
    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        lora_request: LoRARequests = None,
        **unknown: Any,
    ) -> list[RequestOutput]:
        """The output of each prompt, in their order. If one prompt is refused, none is run."""
        _refuse("generate", unknown, ("prompts", "sampling_params", "use_tqdm", "priority", "lora_request"))
        requests = self._create_requests(prompts, sampling_params, priority, lora_request)
        outputs: list[RequestOutput] = []
        stats = self._engine.stats
        start_time, start_tokens = time.monotonic(), stats.generation_tokens
        with (
            progress(
                None, "Generating", "prompt", use_tqdm, total=len(requests), miniters=0, smoothing=0
            ) as bar,
            closing(self._run(requests, streams=False)) as steps,
        ):
            for finished in steps:
                outputs += finished
                if use_tqdm:
                    rate = (stats.generation_tokens - start_tokens) / (time.monotonic() - start_time)
                    bar.set_postfix_str(f"{rate:.1f} output tokens/s", refresh=False)
                    bar.update(len(finished))
        return sorted(outputs, key=lambda output: output.prompt_index)

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: Priorities = None,
        lora_request: LoRARequests = None,
        **unknown: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new in each output as it comes. Closing the iterator aborts what is unfinished."""
        _refuse("stream", unknown, ("prompts", "sampling_params", "priority", "lora_request"))
        requests = self._create_requests(prompts, sampling_params, priority, lora_request)

        def deltas() -> Generator[RequestOutput, None, None]:
            with closing(self._run(requests, streams=True)) as steps:
                for outputs in steps:
                    yield from outputs

        return deltas()

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priorities = None,
        lora_request: LoRARequests = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """The reply to one conversation or to each of several. `template_options` go to `render_chat`."""
        prompts = self.render_chat(messages, **template_options)
        return self.generate(
            prompts, sampling_params, use_tqdm=use_tqdm, priority=priority, lora_request=lora_request
        )

    @forks.unsafe_to_fork()
    def render_chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> list[TokensPrompt]:
        """A prompt for each conversation, to pass to `generate` or `stream`."""
        options = {
            "chat_template": load_template(chat_template),
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        others = ("chat_template_kwargs", "sampling_params", "use_tqdm", "priority", "lora_request")
        _refuse("chat", unknown, (*options, *others))
        options.update(chat_template_kwargs or {})
        self._engine.requests.require_generating()
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        return [render_conversation(self._engine.requests, each, **options) for each in conversations]

    def embed(
        self, prompts: Prompts, *, use_tqdm: bool = True, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text. `PoolingCall` has the options."""
        return self._pool(PoolingCall("embed", [prompts], options), use_tqdm)

    def classify(
        self, prompts: Prompts, *, use_tqdm: bool = True, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each class, for each text."""
        return self._pool(PoolingCall("classify", [prompts], options), use_tqdm)

    def score(
        self, queries: Prompts, documents: Prompts, *, use_tqdm: bool = True, **options: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document fits the one query, or its own."""
        return self._pool(PoolingCall("score", [queries, documents], options), use_tqdm)

    def compile_report(self) -> CompileReport:
        """What compilation and graph capture did, and what has been replayed since."""
        return self._engine.runner.control(GetCompileReport())

    @forks.unsafe_to_fork()
    def verify(self, *, bisect: bool = True) -> VerifyReport:
        """Compares this engine with eager PyTorch at each step size, and seeks the cause of a mismatch.

        The cache is left as it was found, so cached prefixes and unfinished streams go on.
        """
        from compiled_llm.verify.run import verify  # These import torch.
        from model_executor.runner.runner import ModelRunner

        self.config.parallel_config.require_in_process("verify")
        with self._engine.paused() as runner:
            runner = getattr(runner, "target", runner)  # the draft model cannot change an output
            assert isinstance(runner, ModelRunner)
            return verify(runner, self.config, self._args, bisect)

    def start_profile(self) -> None:
        """Records the steps that this thread runs from here on. It needs `profiler_config`."""
        self.control(StartProfile(self._engine.profile_folder))

    def stop_profile(self) -> Path:
        """Writes the trace, and returns its file."""
        return self.control(StopProfile())

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` stands for."""
        return self._engine.default_params.clone()

    @forks.unsafe_to_fork()
    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as Transformers loads it."""
        return self._engine.requests.tokenizer_for("get_tokenizer").transformers_tokenizer

    def get_metrics(self) -> list[Metric]:
        return self._engine.metrics()

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. Returns False, and does nothing, while a stream is unfinished."""
        return self._engine.reset_prefix_cache()

    def control(self, command: Command[T], mode: Mode = "abort") -> T:
        """Runs a command of `model_executor.control`. With "wait", unfinished streams finish first."""
        return self._engine.control(command, waits(mode))

    def update_weights(self, named_tensors: NamedTensors, *, mode: Mode = "wait") -> None:
        """Replaces all weights or some, by Transformers' names, and clears the prefix cache.

        `mode` says whether unfinished streams finish first or are aborted. A refusal changes nothing.
        """
        self.control(UpdateWeights(as_weights(named_tensors)), mode)

    def reload_weights(self, path: str | os.PathLike[str] | None = None, *, mode: Mode = "wait") -> None:
        """As `update_weights`, from a checkpoint: by default the one that the engine was started on."""
        self.control(ReloadWeights(as_source(path)), mode)

    def sleep(self, level: int = 1, mode: Mode = "abort") -> None:
        """Level 1 gives back the cache's memory and moves the weights off a GPU. Level 2 drops them."""
        self.control(Sleep(as_level(level)), mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Dropped weights are read from their checkpoint again; updated ones must be given again."""
        self.control(WakeUp(as_tags(tags)))

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def close(self) -> None:
        """Aborts what is unfinished, and gives back the memory of the weights and the cache."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @forks.unsafe_to_fork()
    def _start(self, args: EngineArgs) -> None:
        forks.avoid_lost_threads()
        self._engine = start_engine(args)
        self._args = copy.copy(args)
        self._adapters = Adapters(self._engine.config, self._engine.control)

    @forks.unsafe_to_fork()
    def _create_requests(
        self, prompts: Any, params: Params, priority: Priorities, lora_request: LoRARequests
    ) -> list[Request]:
        self._engine.require_ready()
        prompts = as_prompt_list(prompts)
        all_params = _one_each("sampling_params", params, self._engine.default_params, len(prompts))
        priorities = _one_each("priority", priority, 0, len(prompts))
        loras = _one_each("lora_request", lora_request, None, len(prompts))
        # By identity, so that an adapter or parameters which many prompts share are looked at once.
        held = {key: self._adapters.hold(lora) for key, lora in {id(lora): lora for lora in loras}.items()}
        prepared, requests = {}, []
        for index, prompt in enumerate(prompts):
            try:
                if (key := id(all_params[index])) not in prepared:
                    prepared[key] = self._engine.requests.prepare(all_params[index])
                options = (prepared[key], priorities[index], index, held[id(loras[index])])
                requests.append(self._engine.requests.create(prompt, *options))
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise RequestError(f"prompts[{index}]: {error}") from None
        return requests

    @forks.unsafe_to_fork()
    def _pool(self, call: PoolingCall, use_tqdm: bool) -> list[Any]:
        self._engine.require_ready()
        job, outputs = call.make_job(self._engine.requests, self._adapters), []
        with (
            progress(None, "Pooling", "text", use_tqdm, total=len(job.requests)) as bar,
            closing(self._run(job.requests, streams=False)) as steps,
        ):
            for finished in steps:
                outputs += finished
                bar.update(len(finished))
        return job.read(outputs)

    def _run(self, requests: list[Request], streams: bool) -> Generator[list[RequestOutput], None, None]:
        """Steps the engine until the requests end, and yields their outputs after each step."""
        unfinished = {request.request_id for request in requests}
        # Any caller's step advances all requests, so outputs can arrive while this generator is suspended.
        arrived: deque[RequestOutput] = deque()
        call = Call()
        try:
            for request in requests:
                self._engine.add(request, arrived.append, streams, call)
            while unfinished:
                if not arrived:
                    self._engine.step()
                outputs = []
                while arrived:
                    outputs.append(output := arrived.popleft())
                    if output.finished:
                        unfinished.remove(output.request_id)
                yield outputs
                if call.is_lost and unfinished:
                    raise RuntimeError(
                        "this call's output was lost to an interrupt or a failure in a step that another "
                        "call ran; the engine is still usable, so call it again"
                    )
        finally:
            if unfinished:
                self._engine.abort(unfinished)


LLM = CompiledLLM


def _one_each(name: str, value: Any, default: Any, num_prompts: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [default if value is None else value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(
            f"{name} has {len(value)} entries for {num_prompts} prompts; give one, or one each"
        )
    return value


def _refuse(method: str, unknown: Mapping[str, Any], known: Iterable[str]) -> None:
    for name, value in unknown.items():
        if not (is_harmless(name, value) or (name in _VLLM_ARGUMENTS and not value)):
            raise RequestError(f"{method} has no argument {name!r}{suggest(name, known)}")
