"""What answers the routes: one engine in this process, or replicas of it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from prometheus_client import Metric as Family
from starlette.types import Send

from compilation.report import announce
from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.chat.conversation import Json
from compiled_llm.chat.image_parts import is_image
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.engine.cache_links import Watcher
from compiled_llm.engine.request import Request
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server.admin import Action
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.limits import LARGE_BODY, parse_object
from compiled_llm.server.metrics import EngineCollector
from compiled_llm.server.reply import Reply
from compiled_llm.server.routes import GENERATING, ROUTES, RUNNING
from compiled_llm.server.transport import send_events, send_json
from kv.prefix_cache import BlockKey
from model_executor.checkpoint import CheckpointError
from model_executor.control import Command, T

logger = logging.getLogger(__name__)


class Offer(NamedTuple):
    # The cards of /v1/models. The first is the default model's.
    models: list[Json]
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

        `tenant` stands for the client's API key. Tenants share nothing of the prefix cache.
        """

    async def answer(self, path: str, body: Json) -> Json | ApiError:
        """The outcome of a line of a batch. An EngineDeadError is raised, as the line is not at fault."""

    async def control(self, command: Command[T]) -> T:
        """Runs a command on every engine. If it would end requests, they finish first."""

    async def administer(self, action: Action, again: bool = False) -> tuple[Json, list[Json]]:
        """Has every engine do it. Returns the answer, and the models that are then served.

        `again` says that it may have been done already.
        """

    async def check_health(self) -> None: ...

    async def metrics(self) -> list[Family]: ...

    def shutdown(self) -> None:
        """Ends open requests with an EngineDeadError."""


def _has_grammar(values: Json) -> bool:
    return any(map(values.get, ("structured_outputs", "response_format", "text", "output_config", "tools")))


# Is shown the first request of a reply, before that runs.
Describe = Callable[[Request], None] | None


def _has_images(values: Json) -> bool:
    """In any API's messages, or in the results of tools within them. The body has not been checked yet."""
    lists = (values.get(key) for key in ("messages", "input", "content", "output"))
    parts = (part for each in lists if isinstance(each, list) for part in each if isinstance(part, dict))
    return any(is_image(part) or _has_images(part) for part in parts)


class EngineService:
    """The Service of one engine."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._llm = frontend, frontend.llm
        self._created = int(time.time())
        max_num_seqs = self._llm.config.scheduler_config.max_num_seqs
        assert max_num_seqs is not None
        self.offer = Offer(self._cards(), max_num_seqs, frontend.config.max_request_bytes)

    @property
    def errored(self) -> bool:
        return self._llm.errored

    async def start(self) -> None:
        """The engine runs already."""

    async def respond(
        self, path: str, body: bytes, send: Send, tenant: int = 0, describe: Describe = None
    ) -> None:
        result = await self._handle(path, body, tenant, describe)
        if not isinstance(result, Reply):
            await send_json(result, send)
        elif result.streams:
            await send_events(result, self._llm.submit(result.id, result.requests, True), send)
        else:
            await send_json(await self._frontend.answer(result), send, result.outcome())

    async def answer(self, path: str, body: Json, describe: Describe = None) -> Json | ApiError:
        try:
            if body.get("previous_response_id"):
                raise RequestError("a batch stores no responses to continue", "previous_response_id")
            run, executor = (
                asyncio.get_running_loop().run_in_executor,
                self._llm.executor_for(
                    False, _has_grammar(body), self._frontend.takes_images and _has_images(body)
                ),
            )
            reply = await run(executor, ROUTES[path].handle, self._frontend, body, 0)
            assert isinstance(reply, Reply)
            if reply.streams:
                raise RequestError("stream must be false in a batch", "stream")
            if describe and path in GENERATING:
                describe(reply.requests[0])
            return await self._frontend.answer(reply)
        except EngineDeadError:
            raise
        except Exception as error:
            return as_api_error(error)

    async def prefill(self, path: str, body: bytes | Json, tenant: int, describe: Describe = None) -> None:
        """Computes only the prompts of a body, for another engine to load."""
        reply = await self._handle(path, body, tenant, describe)
        assert isinstance(reply, Reply)
        if requests := list(filter(None, map(self._llm.requests.prompt_only, reply.requests))):
            stream = self._llm.submit(reply.id, requests, streams=False)
            try:
                async for _ in stream:
                    pass
            finally:
                stream.abort()

    def prompt_blocks(self, request: Request) -> list[BlockKey]:
        return self._llm.requests.prompt_blocks(request)

    async def watch_blocks(self, watcher: Watcher) -> None:
        await self._llm.watch_blocks(watcher)

    async def control(self, command: Command[T]) -> T:
        return await self._llm.control(command, "wait" if command.ends_requests else "abort")

    async def administer(self, action: Action, again: bool = False) -> tuple[Json, list[Json]]:
        try:
            answer = await action.run(self._frontend, again)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        self.offer = self.offer._replace(models=self._cards())
        return answer, self.offer.models

    async def check_health(self) -> None:
        await self._llm.check_health()

    async def metrics(self) -> list[Family]:
        return EngineCollector(self._llm, self._frontend.model_names[0]).collect()

    def shutdown(self) -> None:
        self._llm.shutdown()

    async def _handle(self, path: str, body: bytes | Json, tenant: int, describe: Describe) -> Reply | Json:
        # Templates, tokenizing and grammars can take long, and running streams must not wait for them.
        run, is_huge = asyncio.get_running_loop().run_in_executor, len(body) > LARGE_BODY
        if not isinstance(body, dict):
            body = await run(self._llm.executor_for(is_huge, False), parse_object, body, "the body")
        if path in RUNNING and await self._llm.is_sleeping():
            raise ApiError(503, "the engine is asleep; POST /wake_up wakes it")
        executor = self._llm.executor_for(
            is_huge, _has_grammar(body), self._frontend.takes_images and _has_images(body)
        )
        result = await run(executor, ROUTES[path].handle, self._frontend, body, tenant)
        if describe and path in GENERATING and isinstance(result, Reply):
            describe(result.requests[0])
        return result

    def _cards(self) -> list[Json]:
        """With the fields of OpenAI's API, and then those of Anthropic's."""
        length, created_at = (
            self._frontend.max_model_len,
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
        )
        return [
            {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "compiled-llm",
                "max_model_len": length,
            }
            | {"type": "model", "display_name": name, "created_at": created_at, "max_input_tokens": length}
            for name in self._frontend.listed_models
        ]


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
    if args.serving and frontend.requests.pooling is None:
        announce("chat template")
        try:
            with contextlib.suppress(RequestError):  # There is no tokenizer, or no template.
                frontend.chat_model.log_formats()
        except CheckpointError as error:
            logger.warning("Chat requests will fail: %s", error)
    if args.serving and (images := frontend.requests.images):
        announce("image processor")
        try:
            logger.info("Images are taken, and %s stands for one in a prompt.", images.processor.placeholder)
        except CheckpointError as error:
            logger.warning("Requests with images will fail: %s", error)
    return EngineService(frontend)
