"""Checks messages, and reshapes them where a template would refuse them or leave something out."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from compiled_llm.chat.conversation import Json, read_arguments
from compiled_llm.chat.formats.base import Format, as_json
from compiled_llm.chat.habits import Habits
from compiled_llm.chat.image_parts import is_image, joined
from compiled_llm.requests.inputs import RequestError

_ROLES = ("system", "developer", "user", "assistant", "tool")


def checked(messages: Any) -> list[Json]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"a conversation must be a non-empty list of messages; got {messages!r:.80}")
    return list(map(_checked, messages))


def fitted(messages: list[Json], tools: list[Json], habits: Habits, format: Format) -> list[Json]:
    """Takes checked messages. Those that the template shows as they are stay as they are."""
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = _with_calls_shown(messages, habits, format)
    if tools and not habits.shows_tools:
        messages = _with_tools_described(messages, tools, format)
    roles = [message["role"] for message in messages]
    if "system" in roles[1:] and not habits.shows_several_systems:
        num_leading = len(list(itertools.takewhile("system".__eq__, roles)))
        messages = [*_merged(messages[:num_leading]), *map(_system_as_user, messages[num_leading:])]
    if roles[0] == "system" and not habits.shows_system:
        messages = list(map(_system_as_user, messages))
    if any(itertools.starmap(_repeats, itertools.pairwise(messages))) and not habits.takes_repeated_roles:
        messages = _merged(messages)
    return messages


def _checked(message: Any) -> Json:
    """Templates know no developer role, take null and [] for values, and want content as one string."""
    if not isinstance(message, Mapping):
        raise RequestError(f"a message must be a dict with a role and content; got {message!r:.80}")
    role = message.get("role")
    if role not in _ROLES:
        raise RequestError(f"a message's role must be one of {', '.join(_ROLES)}; got {role!r:.80}")
    plain = {key: value for key, value in message.items() if value is not None}
    if calls := plain.pop("tool_calls", None):
        try:
            plain["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (TypeError, KeyError, AttributeError):
            raise RequestError("each of tool_calls needs a function whose arguments are JSON text") from None
    # Templates know the thoughts by one name or the other.
    if thoughts := plain.get("reasoning") or plain.get("reasoning_content"):
        plain = {"reasoning": thoughts, "reasoning_content": thoughts} | plain
    content = message.get("content")
    if content is None and (role == "assistant" or calls):
        content = ""
    elif isinstance(content, list):
        content = joined([None if is_image(part) else _text_of(part) for part in content])
    if not isinstance(content, str):
        raise RequestError(f"a message's content must be a string or a list of parts; got {content!r:.80}")
    return plain | {"role": "system" if role == "developer" else role, "content": content}


def _with_parsed_arguments(call: Mapping[str, Any]) -> Json:
    """Templates write the arguments as JSON themselves."""
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, dict):
        arguments = read_arguments(arguments or "")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise RequestError(
        f"a content part must be {{'type': 'text', 'text': ...}} or an image; got {part!r:.80}"
    )


def _with_calls_shown(messages: list[Json], habits: Habits, format: Format) -> list[Json]:
    if habits.shows_calls and any(len(each.get("tool_calls", ())) > 1 for each in messages):
        messages = messages if habits.shows_several_calls else list(_one_call_each(messages))
    style, shown = habits.call_style, []
    # Of the tools, by the ids of their calls.
    names: dict[str, Any] = {}
    for message in map(dict, messages):
        calls = message.pop("tool_calls", [])
        names.update((str(call.get("id")), call["function"].get("name")) for call in calls)
        if calls and habits.shows_calls:
            message["tool_calls"] = [_in_style(call, habits) for call in calls]
            message["content"] = "" if style.no_text else message["content"]
        elif calls:
            written = format.write(
                [(str(c["function"].get("name")), c["function"]["arguments"]) for c in calls]
            )
            message["content"] = f"{message['content']}\n{written}".removeprefix("\n")
        elif message["role"] == "tool" and not habits.shows_results:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif message["role"] == "tool":
            if name := names.get(str(message.get("tool_call_id"))):
                message.setdefault("name", name)
            if style.short_ids:
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
        shown.append(message)
    return shown


def _in_style(call: Json, habits: Habits) -> Json:
    if habits.call_style.short_ids:
        call = call | {"id": _short_id(call.get("id"))}
    if habits.call_style.arguments_as_text:
        call = call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
    return call


def _short_id(call_id: Any) -> str:
    text = str(call_id)
    return (
        text if re.fullmatch("[a-zA-Z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
    )


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Each call gets a message of its own, and is followed by its result."""
    # By id, the calls of the last assistant message that have not been placed yet.
    waiting: dict[str, list[Json]] = {}
    head: Json = {}

    def place(calls: list[Json]) -> Iterator[Json]:
        nonlocal head
        for call in calls:
            yield head | {"tool_calls": [call]}
            head = {"role": "assistant", "content": ""}

    for message in messages:
        if message["role"] == "tool":
            yield from place(waiting.pop(str(message.get("tool_call_id")), []))
        else:
            yield from place([call for calls in waiting.values() for call in calls])
            waiting, head = {}, message
            for call in message.get("tool_calls", ()):
                waiting.setdefault(str(call.get("id")), []).append(call)
        if "tool_calls" not in message:
            yield message
    yield from place([call for calls in waiting.values() for call in calls])


def _with_tools_described(messages: list[Json], tools: list[Json], format: Format) -> list[Json]:
    functions = [tool.get("function", tool) for tool in tools]
    # Small models copy the example, so it has real names.
    match functions[0]:
        case {"parameters": {"properties": dict(properties)}}:
            arguments = dict.fromkeys(list(properties)[:1], "...")
        case _:
            arguments = {}
    example = format.write([(str(functions[0].get("name")), arguments)])
    listing = "\n".join(map(as_json, functions))
    text = f"You can call these functions:\n{listing}\n\n"
    text += f"When a function helps to answer, reply only with a call in this form:\n{example}"
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": text}, *messages]
    else:
        messages = [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    # A model that was not trained on tools ignores a description, but follows a turn of its own.
    shown = [
        {"role": "user", "content": "Show me how you call a function."},
        {"role": "assistant", "content": example},
    ]
    at = next((index for index, each in enumerate(messages) if each["role"] == "user"), None)
    return messages if at is None else [*messages[:at], *shown, *messages[at:]]


def _system_as_user(message: Json) -> Json:
    return message | {"role": "user"} if message["role"] == "system" else message


def _repeats(earlier: Json, later: Json) -> bool:
    """Templates that insist on turns count a tool's result as the user's turn."""
    if "tool_calls" in earlier or later["role"] == "tool":
        return False
    return earlier["role"] == later["role"] or (earlier["role"], later["role"]) == ("tool", "user")


def _merged(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        if runs and "tool_calls" not in runs[-1][-1] and _repeats(runs[-1][0], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | run[0] | {"content": "\n\n".join(each["content"] for each in run)} for run in runs]
