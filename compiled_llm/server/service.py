"""What answers the routes: one engine in this process, or replicas of it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from prometheus_client import Metric as Family
from starlette.types import Send

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.limits import parse_object
from compiled_llm.server.metrics import EngineCollector
from compiled_llm.server.openai.frontend import Frontend
from compiled_llm.server.openai.protocol import Json
from compiled_llm.server.openai.replies import Reply
from compiled_llm.server.transport import send_events, send_json
from compiled_llm.tokenizer import HUGE_TEXT
from model_executor.checkpoint import CheckpointError
from model_executor.control import Command, T

logger = logging.getLogger(__name__)

# Leaves room for what a chat template adds.
LARGE_BODY = HUGE_TEXT // 2


class Offer(NamedTuple):
    # The cards of /v1/models. The first is the default model's.
    models: list[Json]
    post_paths: list[str]
    # Those of them that a batch may use.
    generating_paths: list[str]
    max_num_seqs: int
    max_request_bytes: int


class Service(Protocol):
    offer: Offer

    @property
    def errored(self) -> bool:
        """Whether it has failed for good."""

    async def start(self) -> None:
        """Called once, on the event loop that makes all other calls."""

    async def respond(self, path: str, body: bytes, send: Send, tenant: int = 0) -> None:
        """Sends the response to a POST, or raises before it has sent anything. Cancelling it aborts.

        `tenant` is the number of the client's API key. Tenants share nothing of the prefix cache.
        """

    async def answer(self, path: str, body: Json) -> Json | ApiError:
        """The outcome of a line of a batch. An EngineDeadError is raised, as the line is not at fault."""

    async def control(self, command: Command[T]) -> T:
        """Runs a command on every engine. If it would end requests, they finish first."""

    async def check_health(self) -> None: ...

    async def metrics(self) -> list[Family]: ...

    def shutdown(self) -> None:
        """Ends open requests with an EngineDeadError."""


def _has_grammar(values: Json) -> bool:
    return any(map(values.get, ("structured_outputs", "response_format", "tools")))


class EngineService:
    """The Service of one engine."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._llm = frontend, frontend.llm
        self._handlers: dict[str, Callable[[Json, int], Reply | Json]] = {
            **frontend.generators,
            "/tokenize": lambda values, _: frontend.tokenize(values),
            "/detokenize": lambda values, _: frontend.detokenize(values),
        }
        config = self._llm.config
        card: Json = {"object": "model", "created": int(time.time()), "owned_by": "compiled-llm"}
        card["max_model_len"] = config.model_config.max_model_len
        assert config.scheduler_config.max_num_seqs is not None
        self.offer = Offer(
            [{"id": name} | card for name in frontend.listed_models],
            list(self._handlers),
            list(frontend.generators),
            config.scheduler_config.max_num_seqs,
            frontend.config.max_request_bytes,
        )

    @property
    def errored(self) -> bool:
        return self._llm.errored

    async def start(self) -> None:
        """The engine runs already."""

    async def respond(self, path: str, body: bytes, send: Send, tenant: int = 0) -> None:
        # Templates, tokenizing and grammars can take long, and running streams must not wait for them.
        run, is_huge = asyncio.get_running_loop().run_in_executor, len(body) > LARGE_BODY
        values = await run(self._llm.executor_for(is_huge, False), parse_object, body, "the body")
        result = await run(
            self._llm.executor_for(is_huge, _has_grammar(values)), self._handlers[path], values, tenant
        )
        if not isinstance(result, Reply):
            await send_json(result, send)
        elif result.streams:
            await send_events(result, self._llm.submit(result.id, result.requests, True), send)
        else:
            await send_json(await self._frontend.answer(result), send)

    async def answer(self, path: str, body: Json) -> Json | ApiError:
        try:
            executor, generate = (
                self._llm.executor_for(False, _has_grammar(body)),
                self._frontend.generators[path],
            )
            reply = await asyncio.get_running_loop().run_in_executor(executor, generate, body, 0)
            if reply.streams:
                raise RequestError("stream must be false in a batch", "stream")
            return await self._frontend.answer(reply)
        except EngineDeadError:
            raise
        except Exception as error:
            return as_api_error(error)

    async def control(self, command: Command[T]) -> T:
        return await self._llm.control(command, "wait" if command.ends_requests else "abort")

    async def check_health(self) -> None:
        await self._llm.check_health()

    async def metrics(self) -> list[Family]:
        return EngineCollector(self._llm, self._frontend.model_names[0]).collect()

    def shutdown(self) -> None:
        self._llm.shutdown()


@contextlib.contextmanager
def running_engine(args: EngineArgs) -> Iterator[Service]:
    service = start_engine_service(args)
    try:
        yield service
    finally:
        service.shutdown()


def start_engine_service(args: EngineArgs) -> EngineService:
    frontend = Frontend(args)
    # Transformers takes seconds to import, which would stall the streams beside the first chat request.
    if args.serving:
        try:
            with contextlib.suppress(RequestError):  # There is no tokenizer.
                _ = frontend.llm.requests.tokenizer_for("chat").transformers_tokenizer
        except CheckpointError as error:
            logger.warning("Chat requests will fail: %s", error)
    return EngineService(frontend)
