"""What the replies of all APIs share. A whole reply is built as a stream of one piece."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

from compiled_llm.chat.conversation import Event, Json
from compiled_llm.chat.parser import ReplyParser
from compiled_llm.engine.request import Request
from compiled_llm.requests.outputs import LOGITS_NOT_FINITE, CompletionOutput, RequestOutput
from compiled_llm.server.dialects import OPENAI, Dialect
from compiled_llm.server.errors import ApiError
from compiled_llm.server.large_json import SMALL


class Outcome(NamedTuple):
    """Travels with a response's last ASGI message, as its "outcome", from whichever process has made it."""

    error: ApiError | None = None
    response_id: str | None = None
    model: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    # A response for the endpoint to store.
    record: Json | None = None


class StartedChat(NamedTuple):
    model: str
    request: Request
    new_parser: Callable[[], ReplyParser]


class Reply(ABC):
    id_prefix: ClassVar[str]
    dialect: ClassVar[Dialect] = OPENAI

    def __init__(self, model: str, requests: list[Request], streams: bool) -> None:
        self.id = self.id_prefix + uuid.uuid4().hex
        self.model = model
        self.requests = requests
        self.streams = streams
        self.num_prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self.num_output_tokens = 0
        # By prompt index.
        self._num_cached_tokens: dict[int, int] = {}
        self._finish_reason: str | None = None

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._num_cached_tokens.values())

    @property
    def num_thought_tokens(self) -> int:
        return sum(
            each.answer.num_thought_tokens for request in self.requests for each in request.completions
        )

    def is_large(self, outputs: list[RequestOutput]) -> bool:
        """Whether writing them would hold up an event loop."""
        return sum(len(new.token_ids) for output in outputs for new in output.outputs) > SMALL // 4

    @abstractmethod
    def whole(self, outputs: list[RequestOutput]) -> Json: ...

    @abstractmethod
    def chunks(self, output: RequestOutput) -> Iterator[Json]: ...

    @abstractmethod
    def last_chunks(self) -> list[Json]: ...

    def failure_chunks(self, error: ApiError) -> list[Json]:
        return [self.dialect.error_event(error, 0)]

    def outcome(self, error: ApiError | None = None) -> Outcome:
        times = self.requests[0].metrics
        queue, first_token = (
            None if each is None else each - times.arrival_time
            for each in (times.first_scheduled_time, times.first_token_time)
        )
        tokens = self.num_prompt_tokens, self.num_cached_tokens, self.num_output_tokens
        return Outcome(error, self.id, self.model, *tokens, self._finish_reason, queue, first_token)

    def _count(self, output: RequestOutput, new: CompletionOutput) -> None:
        self._num_cached_tokens[output.prompt_index] = output.num_cached_tokens
        self.num_output_tokens += len(new.token_ids)
        self._finish_reason = new.finish_reason or self._finish_reason


def require_no_error(new: CompletionOutput) -> None:
    if new.finish_reason == "error":
        raise ApiError(500 if new.stop_reason == LOGITS_NOT_FINITE else 400, str(new.stop_reason))


class BlockReply(Reply):
    """One output as a row of blocks, each of them thoughts, text or a call."""

    def __init__(self, chat: StartedChat, streams: bool) -> None:
        super().__init__(chat.model, [chat.request], streams)
        self._parser = chat.new_parser()
        self._stop_reason: str | int | None = None
        self._has_begun = False
        # The event that began the open block, and the pieces of its text or its arguments.
        self._first: Event | None = None
        self._pieces: list[str] = []

    def whole(self, outputs: list[RequestOutput]) -> Json:
        for output in outputs:
            list(self.chunks(output))
        return self._final()

    def chunks(self, output: RequestOutput) -> Iterator[Json]:
        (new,) = output.outputs
        require_no_error(new)
        if new.finish_reason == "abort":
            raise ApiError(503, "the request was aborted, as the engine went to sleep or changed its weights")
        self._count(output, new)
        self._stop_reason = new.stop_reason
        # Nothing is sent before the first token, so that until then another replica can take over.
        if not self._has_begun:
            self._has_begun = True
            yield from self._opening()
        for event in self._parser.feed(new.text, new.finished()):
            if event.kind in ("call_end", "call_cut"):
                yield from self._close(event.kind == "call_end")
                continue
            if event.kind != "arguments" and (self._first is None or self._first.kind != event.kind):
                yield from self._close(True)
                self._first = event
                yield from self._begin_block(event)
            if self._first is not None and event.kind != "call":
                self._pieces.append(event.text)
                yield from self._extend_block(self._first, event.text)
        if new.finished():
            yield from self._close(new.finish_reason == "stop")

    def _close(self, is_whole: bool) -> Iterator[Json]:
        if self._first is not None:
            yield from self._end_block(self._first, "".join(self._pieces), is_whole)
        self._first, self._pieces = None, []

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _begin_block(self, first: Event) -> Iterator[Json]: ...

    @abstractmethod
    def _extend_block(self, first: Event, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _end_block(self, first: Event, text: str, is_whole: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _final(self) -> Json:
        """The whole reply, once all outputs are in."""


def new_call_id(prefix: str = "call_") -> str:
    return prefix + uuid.uuid4().hex[:24]
