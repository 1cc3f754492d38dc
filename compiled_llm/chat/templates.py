"""Turns a conversation into a prompt, with the model's chat template."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from compiled_llm.requests.inputs import RequestError, TokensPrompt
from compiled_llm.requests.text_files import read_text
from compiled_llm.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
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


def render_conversation(tokenizer: Tokenizer, conversation: Conversation, **options: Any) -> TokensPrompt:
    """`options` are those of Transformers' `apply_chat_template`."""
    from jinja2 import TemplateError

    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(f"a conversation must be a non-empty list of messages; got {conversation!r:.80}")
    messages = [_for_template(message) for message in conversation]
    if options.get("add_generation_prompt") and options.get("continue_final_message"):
        raise RequestError("continue_final_message=True needs add_generation_prompt=False")
    renderer = tokenizer.transformers_tokenizer
    if options.get("chat_template") is None and renderer.chat_template is None:
        raise RequestError("this model has no chat template; pass one as chat_template, or use generate")
    try:
        text = renderer.apply_chat_template(messages, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise RequestError(f"the chat template cannot render this conversation: {error}") from error
    # The template writes any start-of-sequence token itself.
    return TokensPrompt(prompt_token_ids=tokenizer.encode(text, add_special_tokens=False), prompt=text)


def _for_template(message: Any) -> dict[str, Any]:
    """Templates know no developer role, take null for a value, and want content as one string."""
    if not isinstance(message, Mapping):
        raise RequestError(f"a message must be a dict with a role and content; got {message!r:.80}")
    role = message.get("role")
    if role not in _ROLES:
        raise RequestError(f"a message's role must be one of {', '.join(_ROLES)}; got {role!r:.80}")
    plain = {key: value for key, value in message.items() if value is not None}
    if "tool_calls" in plain:
        try:
            plain["tool_calls"] = [_with_parsed_arguments(call) for call in plain["tool_calls"]]
        except (TypeError, KeyError, ValueError, RecursionError):
            raise RequestError("each of tool_calls needs a function whose arguments are JSON text") from None
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        raise RequestError(
            f"a message's content must be a string or a list of text parts; got {content!r:.80}"
        )
    return plain | {"role": "system" if role == "developer" else role, "content": content}


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves."""
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, dict):
        arguments = json.loads(arguments or "{}")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise RequestError(f"a content part must be {{'type': 'text', 'text': ...}}; got {part!r:.80}")
