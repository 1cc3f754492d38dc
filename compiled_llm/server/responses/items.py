"""Turns input items into messages."""

from typing import Any

from compiled_llm.chat.conversation import Json, call_message
from compiled_llm.chat.image_parts import image_part
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server.bodies import as_content, in_place_of_media
from compiled_llm.server.responses.protocol import adds_tools, flat_name

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def as_items(value: Any) -> list[Any]:
    if not isinstance(value, str | list | tuple):
        raise RequestError(f"input must be a string or a list of items; got {value!r:.80}", "input")
    return [{"role": "user", "content": value}] if isinstance(value, str) else list(value)


def as_messages(instructions: str | None, items: list[Any], takes_images: bool) -> list[Json]:
    """The items of one reply become one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        if adds_tools(item):
            continue
        try:
            message = _as_message(item, takes_images)
        except RequestError as error:
            raise RequestError(f"input.{index}: {error}", f"input.{index}") from None
        if message["role"] == "assistant" and not (messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        if message["role"] == "assistant":
            for key in message.keys() - {"role"}:
                messages[-1][key].append(message[key])
        else:
            messages.append(message)
    return [_joined(message) if message["role"] == "assistant" else message for message in messages]


def _joined(message: Json) -> Json:
    return message | {
        "content": "".join(message["content"]),
        "reasoning": "".join(message["reasoning"]) or None,
    }


def _as_message(item: Any, takes_images: bool) -> Json:
    match item:
        case {"role": str(role), "content": content} if item.get("type") in ("message", None):
            return {"role": role, "content": _content(content, with_images=role != "assistant")}
        case {"type": "reasoning"}:
            return {
                "role": "assistant",
                "reasoning": _content(item.get("content") or item.get("summary") or ""),
            }
        case {
            "type": "function_call",
            "call_id": str(call_id),
            "name": str(name),
            "arguments": str(arguments),
        }:
            call = call_message(call_id, flat_name(name, item.get("namespace")), arguments)
            return {"role": "assistant", "tool_calls": call}
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
            call = call_message(call_id, flat_name(name, item.get("namespace")), {"input": text})
            return {"role": "assistant", "tool_calls": call}
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(call_id),
            "output": output,
        }:
            return {
                "role": "tool",
                "tool_call_id": call_id,
                "content": _content(output, takes_images, is_result=True),
            }
    raise RequestError(
        "an item must be a message, reasoning, a whole call of a function or custom tool, or its output; "
        f"got {item!r:.80}"
    )


def _content(content: Any, with_images: bool = False, is_result: bool = False) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    return as_content([_part(part, with_images, is_result) for part in parts])


def _part(part: Any, with_images: bool, is_result: bool) -> str | Json:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_TYPES:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)} if with_images:
            return image_part(url)
        case {"type": "input_image" | "input_file"} if is_result:
            return in_place_of_media()
    raise RequestError(f"content must be text, or a user's image with an image_url; got {part!r:.80}")
