"""Turns a conversation into a prompt, with the model's chat template."""

import os
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats import choose_format
from compiled_llm.chat.habits import Habits
from compiled_llm.chat.history import checked, fitted
from compiled_llm.requests.inputs import RequestError, TokensPrompt
from compiled_llm.requests.text_files import read_text
from compiled_llm.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_BLANKS = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
_JINJA = re.compile(r"\{[{%]")
# Transformers adds this block to Jinja. It parses as `with` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def load_template(value: str | os.PathLike[str] | None) -> str | None:
    """Takes Jinja text or the path of a file of it, and checks its syntax."""
    if value is None:
        return None
    from jinja2 import Environment, TemplateSyntaxError

    if not isinstance(value, str | os.PathLike):
        raise RequestError(f"chat_template must be Jinja text or a path; got {value!r:.80}")
    try:
        text = value if isinstance(value, str) and _JINJA.search(value) else read_text(value)
    except ValueError as error:
        raise RequestError(f"chat_template holds no Jinja, so it must be a file: {error}") from None
    if not _JINJA.search(text):
        raise RequestError(f"the chat template {value} holds no Jinja, so it would ignore the messages")
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub(r"\1with", text))
    except TemplateSyntaxError as error:
        raise RequestError(f"the chat template cannot render: line {error.lineno}: {error.message}") from None
    return text


class ChatTemplate:
    """A model's template, or `text` in its place. The parsers' names replace what its source suggests."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        text: str | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self.text = text
        self._renderer = tokenizer.transformers_tokenizer
        if text is None and self._renderer.chat_template is None:
            raise RequestError("this model has no chat template; pass one as chat_template, or use generate")
        try:
            # A model may have a second template, for conversations with tools.
            self.source: str = self._renderer.get_chat_template(text, tools=[{}])
        except ValueError as error:
            raise RequestError(f"the chat template cannot be chosen: {error}") from error
        self.format = choose_format(self.source, tool_parser, reasoning_parser)
        self.habits = Habits(self.source, self._probe)

    def render(self, messages: Messages, tools: Sequence[Any] | None = None, **options: Any) -> str:
        """`options` are those of Transformers' `apply_chat_template`."""
        if options.get("add_generation_prompt") and options.get("continue_final_message"):
            raise RequestError("continue_final_message=True needs add_generation_prompt=False")
        schemas = list(map(_schema_of, tools or ()))
        shown = self.format.adapt(fitted(checked(messages), schemas, self.habits, self.format))
        if schemas and not self.habits.takes_bare_tools:
            schemas = [each | {"function": _BLANKS | each.get("function", {})} for each in schemas]
        if "reasoning_effort" in options:
            options["reasoning_effort"] = self.habits.nearest_effort(options["reasoning_effort"])
        return self._apply(shown, schemas or None, **options)

    def _apply(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            return self._renderer.apply_chat_template(
                messages, tools=tools, chat_template=self.text, tokenize=False, **options
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise RequestError(f"the chat template cannot render this conversation: {error}") from error

    def _probe(self, messages: list[Json], tools: list[Json] | None, **variables: Any) -> str | None:
        try:
            return self._apply(messages, tools, add_generation_prompt=True, **variables)
        except RequestError:
            return None


# The last that each tokenizer has used offline, with what its probes have found.
_RECENT = weakref.WeakKeyDictionary[Tokenizer, ChatTemplate]()


def render_conversation(tokenizer: Tokenizer, messages: Messages, **options: Any) -> TokensPrompt:
    """`options` are those of Transformers' `apply_chat_template`."""
    template, chat_template = _RECENT.get(tokenizer), options.pop("chat_template", None)
    if template is None or template.text != chat_template:
        template = _RECENT[tokenizer] = ChatTemplate(tokenizer, chat_template)
    return as_prompt(
        tokenizer, template.render(messages, **options), bool(options.get("add_generation_prompt"))
    )


def as_prompt(
    tokenizer: Tokenizer, text: str, begins_reply: bool, add_special_tokens: bool = False
) -> TokensPrompt:
    """A template writes any start-of-sequence token itself."""
    token_ids = tokenizer.encode(text, add_special_tokens)
    return TokensPrompt(prompt_token_ids=token_ids, prompt=text, begins_reply=begins_reply)


def _schema_of(tool: Any) -> Json:
    if callable(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    if not isinstance(tool, dict):
        raise RequestError(f"a tool must be a dict or a function; got {tool!r:.80}")
    return tool
