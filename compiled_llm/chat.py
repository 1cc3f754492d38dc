"""Turns a conversation into a prompt, with the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from compiled_llm.inputs import RequestError, TokensPrompt
from compiled_llm.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]


def render_conversation(tokenizer: Tokenizer, conversation: Conversation, **options: Any) -> TokensPrompt:
    """`options` are those of Transformers' `apply_chat_template`."""
    from jinja2 import TemplateError

    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(f"a conversation must be a non-empty list of messages; got {conversation!r:.80}")
    messages = [_plain_message(message) for message in conversation]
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


def _plain_message(message: Any) -> dict[str, Any]:
    """The message with its content as one string, which is all that most templates take."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"a message must be a dict with a role and content; got {message!r:.80}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        raise RequestError(
            f"a message's content must be a string or a list of text parts; got {content!r:.80}"
        )
    return {**message, "content": content}


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise RequestError(f"a content part must be {{'type': 'text', 'text': ...}}; got {part!r:.80}")
