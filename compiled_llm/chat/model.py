"""All that a conversation asks of the engine: a prompt, a grammar, and a way to read the reply."""

import bisect
import dataclasses
import logging
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from compiled_llm.chat.conversation import Conversation, Json, Tool
from compiled_llm.chat.formats import recognise
from compiled_llm.chat.history import checked
from compiled_llm.chat.parser import EventSource, ReplyParser, Scanning
from compiled_llm.chat.response_template import ResponseTemplate, TemplateReading
from compiled_llm.chat.rules import Rules
from compiled_llm.chat.templates import ChatTemplate, as_prompt, read_images
from compiled_llm.engine.grammar import TAG
from compiled_llm.engine.grammar_lark import lenient
from compiled_llm.engine.reading import Reading
from compiled_llm.engine.request_factory import RequestFactory
from compiled_llm.requests.inputs import ContextLengthError, RequestError, TokensPrompt
from compiled_llm.requests.structured_outputs import StructuredOutputsParams, framed

logger = logging.getLogger(__name__)

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class PreparedChat(NamedTuple):
    prompt: TokensPrompt
    form: StructuredOutputsParams | None
    reading: Reading
    stop_token_ids: list[int]
    # Each output needs one.
    new_parser: Callable[[], ReplyParser]


class ChatModel:
    """Safe on any thread."""

    def __init__(
        self,
        requests: RequestFactory,
        text: str | None,
        tool_parser: str | None,
        reasoning_parser: str | None,
    ) -> None:
        self._requests = requests
        self._tokenizer = requests.tokenizer_for("chat")
        self._template = ChatTemplate(self._tokenizer, text, tool_parser, reasoning_parser, requests.images)
        self._format = self._template.format
        self._is_known = bool(tool_parser or recognise(self._template.source))
        # The checkpoint's account of its replies holds only for its own template.
        self._own = None if text or tool_parser or reasoning_parser else self._load_response_template()

    def log_formats(self) -> None:
        thoughts = self._format.thoughts
        name = "the checkpoint's response_template" if self._own else self._format.names[0]
        logger.info(
            "Replies are read as %s%s.", name, f", with thoughts in {thoughts.open}" if thoughts else ""
        )
        if not self._template.habits.shows_tools:
            logger.info("The chat template shows no tools, so they are described in the system message.")
        elif not self._is_known:
            loss = (
                "strict and allowed_tools hold only for forced calls"
                if self._own
                else "they may come as text"
            )
            logger.warning(
                "The template's tool calls are in no known format, so %s; see --tool-call-parser.", loss
            )

    def prompt(self, conversation: Conversation, add_special_tokens: bool = False) -> TokensPrompt:
        try:
            images = read_images(
                self._requests,
                conversation.messages,
                conversation.mm_processor_kwargs,
                conversation.cache_salt,
            )
            text, begins_reply = self._render(conversation), conversation.add_generation_prompt
            return as_prompt(self._requests, text, images, begins_reply, add_special_tokens)
        except RequestError as error:
            error.param = error.param or "messages"
            raise

    def shortened(self, conversation: Conversation, max_tokens: int) -> Conversation:
        """Without as few of its oldest turns as it takes to fit. System messages and the last turn stay."""
        messages = checked(conversation.messages)
        starts = [0, *(index for index, each in enumerate(messages) if index and each["role"] == "user")]

        def from_turn(start: int) -> Conversation:
            kept = (
                index for index, each in enumerate(messages) if index >= start or each["role"] == "system"
            )
            return dataclasses.replace(
                conversation, messages=[conversation.messages[index] for index in kept]
            )

        def fits(start: int) -> bool:
            try:
                return len(self.prompt(from_turn(start))["prompt_token_ids"]) <= max_tokens
            except ContextLengthError:  # Its images alone are too long.
                return False

        if fits(0):
            return conversation
        return from_turn(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def prepare(
        self, conversation: Conversation, max_model_len: int, add_special_tokens: bool = False
    ) -> PreparedChat:
        tools, form = conversation.callable_tools(), conversation.form
        prompt = self.prompt(conversation, add_special_tokens)
        is_held = self._needs_grammar(conversation, tools)
        read = partial(self._format.read, tools={tool.name: tool for tool in tools}, is_held=is_held)
        primer = self._bounded(self._primer(conversation, prompt["prompt"]), max_model_len)
        scanning = partial(Scanning, read, primer)
        stage = scanning().first_stage
        if is_held:
            form = self._calls_form(conversation, tools)
        if form is not None:
            form = framed(form, self._format.frame(self._requests.grammars, stage, is_held))

        new_source: Callable[[], EventSource] = scanning
        kept = self._token_ids(self._format.markers(bool(tools)))
        if self._own and not is_held and (not tools or self._template.habits.shows_tools):
            primer = self._bounded(self._own.primer(prompt["prompt"]), max_model_len)
            new_source = partial(TemplateReading, self._own, primer, tools)
            kept = self._own_token_ids
        return PreparedChat(
            prompt,
            form,
            self._format.reading(stage)._replace(kept_token_ids=kept),
            sorted(self._token_ids(self._format.stop_tags)) if tools else [],
            lambda: ReplyParser(new_source(), conversation.tool_choice.several),
        )

    def _load_response_template(self) -> ResponseTemplate | None:
        definition = getattr(self._tokenizer.transformers_tokenizer, "response_template", None)
        try:
            return ResponseTemplate(definition) if definition else None
        except (ImportError, ValueError, TypeError) as error:
            logger.warning("This Transformers cannot read the checkpoint's response_template: %s", error)
            return None

    @cached_property
    def _own_token_ids(self) -> frozenset[int]:
        assert self._own is not None
        added = self._tokenizer.transformers_tokenizer.get_added_vocab()
        return frozenset(token_id for token, token_id in added.items() if self._own.uses(token))

    def _token_ids(self, markers: tuple[str, ...]) -> frozenset[int]:
        token_ids = (self._tokenizer.token_id(tag) for marker in markers for tag in TAG.findall(marker))
        return frozenset(token_id for token_id in token_ids if token_id is not None)

    def _render(self, conversation: Conversation) -> str:
        # A model that may not call need not be taught how.
        shown = conversation.tools and (
            conversation.tool_choice.mode != "none" or self._template.habits.shows_tools
        )
        tools = (
            [{"type": "function", "function": tool.function} for tool in conversation.tools]
            if shown
            else None
        )
        try:
            return self._template.render(
                conversation.messages,
                tools,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **conversation.template_variables,
            )
        except RequestError as error:
            raise RequestError(str(error), "messages") from None

    def _primer(self, conversation: Conversation, prompt: str) -> str:
        """What the prompt holds of the reply. A tag in an earlier message must not count."""
        messages, content = conversation.messages, ""
        if conversation.continue_final_message:
            messages, content = messages[:-1], checked(messages[-1:])[0]["content"]
        if not any(marker in prompt for marker in self._format.markers(has_calls=False)):
            return content
        closed = {"messages": messages, "add_generation_prompt": False, "continue_final_message": False}
        try:
            earlier = self._render(dataclasses.replace(conversation, **closed))  # type: ignore[arg-type]
        except RequestError:
            earlier = prompt
        if prompt.startswith(earlier):
            turn = prompt[len(earlier) :]
        elif content:
            turn = prompt[len(os.path.commonprefix([earlier, prompt])) :]  # noqa: RUF071
        else:
            turn = ""
        # Some templates always open the reply, and some rewrite the history when they do.
        ending = (tag for tag in self._format.thoughts or () if prompt.rstrip().endswith(tag))
        return self._format.primer(turn or next(ending, ""), content)

    def _bounded(self, primer: str, limit: int) -> str:
        """Each output's parser reads all of it, even if the prompt is truncated."""
        if len(primer) >= limit and (count := len(self._tokenizer.encode(primer, False))) >= limit:
            message = f"the reply that the prompt begins has {count} tokens, but max_model_len is {limit}"
            raise ContextLengthError(message, count, limit)
        return primer

    def _needs_grammar(self, conversation: Conversation, tools: list[Tool]) -> bool:
        if not tools:
            return False
        if conversation.tool_choice.mode == "required" or conversation.form:
            return True
        if self._own and not self._is_known and self._template.habits.shows_tools:
            return False  # The model writes a format that we have no grammar for.
        return len(tools) < len(conversation.tools) or any(tool.strict for tool in tools)

    def _calls_form(self, conversation: Conversation, tools: list[Tool]) -> StructuredOutputsParams:
        """The form of a reply that calls the tools or, under "auto", gives an answer instead."""
        (mode, _, several), rules = conversation.tool_choice, Rules(self._requests.grammars)

        def schema_of(tool: Tool) -> Json | None:
            schema = tool.parameters or _NO_PARAMETERS
            return schema if tool.strict else lenient(schema) if mode == "required" else None

        call = rules.add(
            " | ".join(self._format.call_rule(rules, tool.name, schema_of(tool)) for tool in tools)
        )
        if mode == "required":
            start = self._format.forced_rule(rules, call, several)
        elif conversation.form is None:
            start = self._format.auto_rule(rules, call, several)
        elif (schema := conversation.form.json_schema()) is not None:
            answer = self._format.answer_rule(rules, rules.json(schema))
            start = f"{self._format.forced_rule(rules, call, several)} | {answer}"
        else:
            raise RequestError("structured_outputs can go with tools only if its form is JSON")
        return StructuredOutputsParams(grammar=rules.grammar(start))
