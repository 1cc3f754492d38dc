"""What every API's request is turned into, and the events that every API's reply is made from."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import StructuredOutputsParams

Json = dict[str, Any]

# The closing quote is optional, or each quote in a string that is left open would start a search to the end.
JSON_STRING = r'"(?s:\\.|[^"\\])*+"?'
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}


class Event(NamedTuple):
    """A piece of a reply. A "call" has the tool's name, and is followed by the pieces of its JSON arguments.

    Then comes "call_end", or "call_cut" if the arguments broke off.
    """

    kind: Literal["thought", "text", "call", "arguments", "call_end", "call_cut"]
    text: str = ""


class Tool(NamedTuple):
    # As templates take it: a name, and perhaps a description, parameters and `strict`.
    function: Json

    @property
    def name(self) -> str:
        return self.function["name"]

    @property
    def parameters(self) -> Json | None:
        return self.function.get("parameters")

    @property
    def strict(self) -> bool:
        return bool(self.function.get("strict"))


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    # The tools that may be called. None stands for all.
    names: tuple[str, ...] | None = None
    several: bool = True


@dataclass(frozen=True, kw_only=True)
class Conversation:
    # As Transformers' templates take them, which is also the shape of OpenAI's chat.
    messages: list[Json]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    # Of an answer that calls no tool.
    form: StructuredOutputsParams | None = None
    template_variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # For its images.
    mm_processor_kwargs: Json | None = None
    cache_salt: str | None = None

    def callable_tools(self) -> list[Tool]:
        tools, (mode, names, _) = {tool.name: tool for tool in self.tools}, self.tool_choice
        if len(tools) < len(self.tools):
            raise RequestError("tools has two functions of the same name", "tools")
        allowed = tools.keys() if names is None else set(names)
        for name in allowed - tools.keys():
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        chosen = [tool for tool in self.tools if mode != "none" and tool.name in allowed]
        if mode == "required" and not chosen:
            raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
        return chosen


def thinking_variables(effort: str | None, thinks: bool | None = None) -> Json:
    """Under the names that templates read. The effort "none" switches thinking off, and any other on."""
    if thinks is None and effort is not None:
        thinks = effort != "none"
    variables = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
    return {name: value for name, value in variables.items() if value is not None}


def call_message(call_id: str, name: str, arguments: str | Json) -> Json:
    """An item of an assistant message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(text: str) -> Json:
    """Arguments that are unfinished or misspelt are kept as text, as a part of them would be another call."""
    from pydantic_core import from_json

    # Models often leave the line breaks in a string as they are.
    escaped = re.sub(JSON_STRING, lambda string: string[0].translate(_ESCAPES), text.strip())
    try:
        value = from_json(escaped or "{}", allow_inf_nan=False)
    except (ValueError, TypeError):
        value = None
    return value if isinstance(value, dict) else {"arguments": text}
