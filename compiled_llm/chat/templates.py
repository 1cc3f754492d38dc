"""Turns a conversation into a prompt, with the model's chat template."""

import os
import re
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats import choose_format
from compiled_llm.chat.habits import Habits
from compiled_llm.chat.history import checked, fitted
from compiled_llm.chat.image_parts import as_parts, as_text, has_images, image_sources, without_tokens
from compiled_llm.engine.request_factory import RequestFactory
from compiled_llm.requests.inputs import RequestError, TokensPrompt
from compiled_llm.requests.text_files import read_text
from compiled_llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from compiled_llm.images.reader import ImageReader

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
        images: "ImageReader | None" = None,
    ) -> None:
        self.text, self._images = text, images
        self._chosen = text = tokenizer.processor_template() if text is None else text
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
        if self._images and any(has_images(str(message.get("content"))) for message in messages):
            messages, tools = without_tokens([messages, tools], self._images.reserved_tokens)
        if self._images or self._needs_parts:
            messages = [message | {"content": self._content(message)} for message in messages]
        return self._apply_plainly(messages, tools, **options)

    def _content(self, message: Json) -> Any:
        """As a string or as parts, whichever the template shows."""
        content = message.get("content")
        if not isinstance(content, str):
            return content
        if has_images(content) and (message["role"] != "user" or not self._shows_image_parts):
            assert self._images is not None
            content = as_text(content, self._images.processor.in_chat)
        return as_parts(content) if has_images(content) or self._needs_parts else content

    @cached_property
    def _needs_parts(self) -> bool:
        return "probe" not in self._shown("probe") and "probe" in self._shown(as_parts("probe"))

    @cached_property
    def _shows_image_parts(self) -> bool:
        assert self._images is not None
        shown = self._shown([{"type": "image"}, *as_parts("probe")])
        return shown.count(self._images.processor.placeholder) == 1 and "probe" in shown

    def _shown(self, content: Any) -> str:
        try:
            return self._apply_plainly([{"role": "user", "content": content}], None)
        except RequestError:
            return ""

    def _apply_plainly(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            return self._renderer.apply_chat_template(
                messages, tools=tools, chat_template=self._chosen, tokenize=False, **options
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


def render_conversation(
    requests: RequestFactory, messages: Messages, mm_processor_kwargs: Any = None, **options: Any
) -> TokensPrompt:
    """`options` are those of Transformers' `apply_chat_template`."""
    tokenizer = requests.tokenizer_for("chat")
    template, chat_template = _RECENT.get(tokenizer), options.pop("chat_template", None)
    if template is None or template.text != chat_template:
        template = _RECENT[tokenizer] = ChatTemplate(tokenizer, chat_template, images=requests.images)
    images = read_images(requests, messages, mm_processor_kwargs)
    text, begins_reply = template.render(messages, **options), bool(options.get("add_generation_prompt"))
    return as_prompt(requests, text, images, begins_reply)


def read_images(requests: RequestFactory, messages: Any, options: Any, salt: str | None = None) -> list[Any]:
    sources = image_sources(messages)
    return requests.require_images().read(sources, options, salt) if sources else []


def as_prompt(
    requests: RequestFactory,
    text: str,
    images: list[Any],
    begins_reply: bool,
    add_special_tokens: bool = False,
) -> TokensPrompt:
    """A template writes any start-of-sequence token itself, but a processor's need not, as LLaVA's."""
    tokenizer = requests.tokenizer_for("chat")
    if tokenizer.has_processor:
        bos = tokenizer.transformers_tokenizer.bos_token
        add_special_tokens |= not (bos and text.startswith(bos))
    if not images:
        token_ids = tokenizer.encode(text, add_special_tokens)
        return TokensPrompt(prompt_token_ids=token_ids, prompt=text, begins_reply=begins_reply)
    token_ids = requests.require_images().encode(text, images, add_special_tokens)
    return TokensPrompt(
        prompt_token_ids=token_ids, prompt=text, begins_reply=begins_reply, multi_modal_data={"image": images}
    )


def _schema_of(tool: Any) -> Json:
    if callable(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    if not isinstance(tool, dict):
        raise RequestError(f"a tool must be a dict or a function; got {tool!r:.80}")
    return tool
