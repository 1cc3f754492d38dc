"""The models that are served, and the making of the engine's requests. It knows no API."""

import contextlib
import dataclasses
import json
from functools import cached_property
from typing import Any

from compilation.errors import ConfigError
from compiled_llm.api.async_llm import AsyncLLM
from compiled_llm.chat.conversation import Conversation, Json
from compiled_llm.chat.model import ChatModel
from compiled_llm.chat.templates import load_template
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.server import FrontendConfig
from compiled_llm.engine.adapters import HeldAdapter
from compiled_llm.requests.inputs import RequestError, TokensPrompt
from compiled_llm.requests.lora_request import LoRARequest
from compiled_llm.server.bodies import Body, GenerationBody
from compiled_llm.server.errors import ApiError
from compiled_llm.server.large_json import off_loop
from compiled_llm.server.reply import Reply, StartedChat
from model_executor.config import LoRAConfig


class Frontend:
    """The methods that take a body may take long, and are safe on any thread."""

    def __init__(self, args: EngineArgs) -> None:
        self.config = args.build(FrontendConfig)
        self._template = load_template(self.config.chat_template)
        loras = [_lora_module(entry, number) for number, entry in enumerate(self.config.lora_modules, 1)]
        if loras and not args.build(LoRAConfig).enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora")
        self.llm = AsyncLLM(args)
        self.model_names = self.config.served_model_name or [self.llm.config.model_config.model]
        try:
            names = [*self.model_names, *(lora.name for lora in loras)]
            if taken := [lora.name for lora in loras if names.count(lora.name) > 1]:
                raise ConfigError(f"--lora-modules: two models have the name {taken[0]!r}")
            # By name. Other threads read it, so it is replaced and never changed.
            self.adapters = {lora.name: self.llm.adapters.hold(lora) for lora in loras}
        except BaseException:
            self.llm.shutdown()
            raise
        self.requests = self.llm.requests
        self.defaults = self.llm.get_default_sampling_params()
        assert self.llm.config.model_config.max_model_len is not None
        self.max_model_len = self.llm.config.model_config.max_model_len

    @property
    def listed_models(self) -> list[str]:
        return [*self.model_names, *self.adapters]

    @property
    def takes_images(self) -> bool:
        return self.requests.images is not None

    @cached_property
    def chat_model(self) -> ChatModel:
        structured = self.llm.config.structured_outputs_config
        reasoning_parser = self.config.reasoning_parser or (
            structured.reasoning_parser if structured else None
        )
        return ChatModel(self.requests, self._template, self.config.tool_call_parser, reasoning_parser)

    async def answer(self, reply: Reply) -> Json:
        """Runs the requests of a reply that does not stream. Cancelling it aborts them."""
        stream = self.llm.submit(reply.id, reply.requests, streams=False)
        try:
            outputs = [output async for arrived in stream for output in arrived]
        finally:
            stream.abort()
        return (
            await off_loop(lambda: reply.whole(outputs)) if reply.is_large(outputs) else reply.whole(outputs)
        )

    def model(self, body: Body) -> tuple[str, HeldAdapter | None]:
        name, adapters = body.model or self.model_names[0], self.adapters
        if name not in self.model_names and name not in adapters:
            raise no_such_model(name, self.listed_models)
        return name, adapters.get(name)

    def start_chat(
        self,
        conversation: Conversation,
        body: GenerationBody,
        tenant: int,
        max_tokens: int | None,
        add_special_tokens: bool = False,
        **sampling: Any,
    ) -> StartedChat:
        """`sampling` has the fields of SamplingParams that the body knows by other names."""
        self.requests.require_generating()
        model, adapter = self.model(body)
        if (
            conversation.tools
            and conversation.tool_choice.mode == "auto"
            and not self.config.enable_auto_tool_choice
        ):
            raise RequestError("tool_choice 'auto' is switched off here; use 'required' or name a function")
        conversation = dataclasses.replace(conversation, cache_salt=body.salt(tenant))
        chat = self.chat_model.prepare(conversation, self.max_model_len, add_special_tokens)
        limit = self.llm.max_new_tokens if max_tokens is None else max_tokens
        params = body.sampling_params(
            self.defaults, max_tokens=limit, structured_outputs=chat.form, **sampling
        )
        if chat.stop_token_ids and not params.ignore_eos:
            params = dataclasses.replace(
                params, stop_token_ids=[*chat.stop_token_ids, *(params.stop_token_ids or ())]
            )
        prompt = self.truncated(chat.prompt, body, limit)
        prompt["cache_salt"] = body.salt(tenant)
        request = self.requests.create(prompt, params, body.priority, 0, adapter, chat.reading)
        return StartedChat(model, request, chat.new_parser)

    def truncated(self, prompt: TokensPrompt, body: GenerationBody, max_tokens: int | None) -> TokensPrompt:
        """As many of its last tokens as the body allows. -1 allows all that leave room for the output."""
        if (count := body.truncate_prompt_tokens) == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or at least 1")
        if count == -1:
            count = self.max_model_len - (max_tokens if max_tokens and max_tokens < self.max_model_len else 1)
        if count is None or len(prompt["prompt_token_ids"]) <= count:
            return prompt
        if "multi_modal_data" in prompt:
            raise RequestError("truncate_prompt_tokens cannot cut a prompt that has images")
        token_ids = prompt["prompt_token_ids"][-count:]
        return TokensPrompt(prompt_token_ids=token_ids, begins_reply=prompt.get("begins_reply", False))


def no_such_model(name: str, served: list[str]) -> ApiError:
    return ApiError(404, f"the model {name!r:.200} is not served here; use {', '.join(served)}", "model")


def _lora_module(entry: str, number: int) -> LoRARequest:
    """From NAME=PATH, or from a JSON object with "name" and "path"."""
    name, _, path = entry.partition("=")
    if entry.startswith("{"):
        name = path = ""
        with contextlib.suppress(ValueError):
            fields = json.loads(entry)
            if fields.keys() <= {"name", "path", "base_model_name"}:
                name, path = fields.get("name"), fields.get("path")
    if not (name and path):
        raise ConfigError(f"--lora-modules takes NAME=PATH; got {entry!r:.200}")
    return LoRARequest(name, number, path)
