"""Checks a request's body and makes the engine's requests from it. It knows nothing of HTTP."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from compilation.errors import ConfigError
from compiled_llm.api.async_llm import AsyncLLM
from compiled_llm.chat.templates import load_template
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.server import FrontendConfig
from compiled_llm.requests.inputs import RequestError, TokensPrompt
from compiled_llm.requests.lora_request import LoRARequest
from compiled_llm.server.errors import ApiError
from compiled_llm.server.large_json import off_loop
from compiled_llm.server.openai.parsers import THINK_CLOSE, THINK_OPEN, ReplyParser
from compiled_llm.server.openai.prompts import chat_prompt, completion_prompts
from compiled_llm.server.openai.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Json,
    TokenizeBody,
)
from compiled_llm.server.openai.replies import ChatReply, CompletionReply, Reply
from compiled_llm.server.openai.tools import call_structure, callable_functions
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
            self._adapters = {lora.name: self.llm.adapters.hold(lora) for lora in loras}
        except BaseException:
            self.llm.shutdown()
            raise
        # By URL.
        self.generators = {"/v1/completions": self._completion, "/v1/chat/completions": self._chat}
        self._requests = self.llm.requests
        self._defaults = self.llm.get_default_sampling_params()

    @property
    def listed_models(self) -> list[str]:
        return [*self.model_names, *self._adapters]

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

    def tokenize(self, values: Json) -> Json:
        body = TokenizeBody.read(values)
        self._model(body)
        tokenizer = self._requests.tokenizer_for("/tokenize")
        if body.prompt is not None and body.messages is None:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        elif body.messages is not None and body.prompt is None:
            text = chat_prompt(tokenizer, self._template, body.messages, body)["prompt"]
            tokens = tokenizer.encode(text, bool(body.add_special_tokens))
        else:
            raise RequestError("give either prompt or messages", "prompt")
        return {
            "count": len(tokens),
            "max_model_len": self.llm.config.model_config.max_model_len,
            "tokens": tokens,
        }

    def detokenize(self, values: Json) -> Json:
        body = DetokenizeBody.read(values)
        self._model(body)
        with _blaming(["tokens"]):
            self._requests.check_ids("tokens", body.tokens)
        return {"prompt": self._requests.tokenizer_for("/detokenize").decode(body.tokens)}

    def _completion(self, values: Json, tenant: int) -> Reply:
        body = CompletionBody.read(values)
        model = self._model(body)
        form = "structured_outputs" if body.structured_outputs else "response_format"
        with _blaming(
            CompletionBody.model_fields, prompt_token_ids="prompt", text="prompt", structured_outputs=form
        ):
            scores_prompt = body.echo and body.logprobs is not None
            if body.echo:
                self._requests.tokenizer_for("echo")
            if scores_prompt and body.prompt_logprobs not in (None, body.logprobs):
                raise RequestError("prompt_logprobs must equal logprobs, which scores the prompt under echo")
            limit = self._defaults.max_tokens if body.max_tokens is None else body.max_tokens
            params = body.sampling_params(
                self._defaults,
                max_tokens=limit or 1,
                logprobs=body.logprobs,
                structured_outputs=body.structure(),
                prompt_logprobs=body.logprobs if scores_prompt else body.prompt_logprobs,
            )
            prepared = self._requests.prepare(params)
            adapter, salt = self._adapters.get(model), {"cache_salt": body.salt(tenant)}
            prompts = (self._prompt(each, body) | salt for each in completion_prompts(body))
            requests = [
                self._requests.create(prompt, prepared, body.priority, index, adapter)
                for index, prompt in enumerate(prompts)
            ]
        return CompletionReply(body, model, requests)

    def _chat(self, values: Json, tenant: int) -> Reply:
        body = ChatBody.read(values)
        model = self._model(body)
        form = (
            "tools" if body.tools else "structured_outputs" if body.structured_outputs else "response_format"
        )
        with _blaming(
            ChatBody.model_fields, prompt="messages", logprobs="top_logprobs", structured_outputs=form
        ):
            if body.top_logprobs and not body.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true")
            functions, structure = callable_functions(body), body.structure()
            tokenizer = self._requests.tokenizer_for("chat")
            prompt = chat_prompt(tokenizer, self._template, body.messages, body)
            if body.add_special_tokens:
                prompt["prompt_token_ids"] = tokenizer.encode(prompt["prompt"])
            if functions and body.tool_choice == "auto":
                self._check_auto_tool_choice()
            if functions and (
                body.tool_choice != "auto" or structure or any(each.strict for each in functions)
            ):
                structure = call_structure(body, functions, structure, self._requests.grammars)
            reasoning = self._reasoning_after(prompt["prompt"])
            limits = (body.max_completion_tokens, body.max_tokens, self.llm.max_new_tokens)
            params = body.sampling_params(
                self._defaults,
                max_tokens=next((limit for limit in limits if limit is not None), None),
                logprobs=body.top_logprobs if body.logprobs else None,
                structured_outputs=structure
                and dataclasses.replace(structure, reasoning=reasoning or structure.reasoning),
            )
            # Some tokenizers count the tags that the parser looks for as special.
            if (functions or reasoning) and body.skip_special_tokens is None:
                params.skip_special_tokens = False
            prompt["cache_salt"] = body.salt(tenant)
            request = self._requests.create(prompt, params, body.priority, adapter=self._adapters.get(model))
        max_calls = 0 if not functions else math.inf if body.parallel_tool_calls else 1
        return ChatReply(body, model, request, lambda: ReplyParser(reasoning, max_calls))

    def _model(self, body: Body) -> str:
        if body.model and body.model not in self.listed_models:
            served = ", ".join(self.listed_models)
            raise ApiError(404, f"the model {body.model!r:.200} is not served here; use {served}", "model")
        return body.model or self.model_names[0]

    def _prompt(self, prompt: str | list[int], body: CompletionBody) -> Any:
        if isinstance(prompt, list):
            return {"prompt_token_ids": prompt}
        if body.add_special_tokens:
            return {"prompt": prompt}
        token_ids = self._requests.tokenizer_for("a text prompt").encode(prompt, add_special_tokens=False)
        return TokensPrompt(prompt_token_ids=token_ids, prompt=prompt)

    def _check_auto_tool_choice(self) -> None:
        if not self.config.enable_auto_tool_choice:
            raise RequestError("tool_choice 'auto' is switched off here; use 'required' or name a function")
        template = self._template or self._requests.tokenizer_for("chat").transformers_tokenizer.chat_template
        if "tools" not in str(template):
            raise RequestError(
                "tool_choice 'auto' needs a chat template that shows the model its tools, and this one does "
                "not; use 'required', name a function, or serve with --chat-template"
            )

    def _reasoning_after(self, prompt: str) -> Literal["optional", "open"] | None:
        """Some templates open the reasoning for the model, and some close it to switch it off."""
        ending = prompt.rstrip()
        if self.config.reasoning_parser is None or ending.endswith(THINK_CLOSE):
            return None
        return "open" if ending.endswith(THINK_OPEN) else "optional"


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


@contextlib.contextmanager
def _blaming(fields: Collection[str], **field_of_name: str) -> Iterator[None]:
    """Gives a refusal the first field that its message names. The engine has its own names for some."""
    try:
        yield
    except RequestError as error:
        if error.param is None:
            named = (field_of_name.get(word, word) for word in re.findall(r"\w+", str(error)))
            error.param = next((name for name in named if name in fields), None)
        raise
