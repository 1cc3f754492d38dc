"""The body of a request, and the conversation that it stands for."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from compiled_llm.chat.conversation import Conversation, Json, ToolChoice, call_message, thinking_variables
from compiled_llm.chat.image_parts import image_part
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server import limits
from compiled_llm.server.bodies import (
    Effort,
    GenerationBody,
    Object,
    Objects,
    Phrases,
    TemplateVariables,
    ToolName,
    as_content,
    as_tools,
    in_place_of_media,
    schema_form,
)

# Claude Code puts this first, with a value that changes in every request and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")


class ClientTool(Object):
    ignored = ("cache_control", "defer_loading", "eager_input_streaming", "allowed_callers", "input_examples")
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def function(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }


class Choice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), several=False)
        return ToolChoice(
            "required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use
        )


class Thinking(Object):
    # Anthropic's models take the budget as a target and not as a limit.
    ignored = ("budget_tokens", "display", "block_binding")
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Object):
    type: Literal["json_schema"]
    # BaseModel has a method of this name.
    definition: Json = Field(alias="schema")


class OutputConfig(Object):
    ignored = ("task_budget",)
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(GenerationBody, TemplateVariables):
    # context_management lets a server drop old thoughts and results. This one keeps them.
    ignored = (
        *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "context_management"),
        *("diagnostics", "user_profile_id", "workspace_id", "betas", "billing_policy"),
    )
    messages: Objects
    # Text, or a list of text blocks.
    system: Any = ""
    tools: Objects = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    # Where output_config.format used to be.
    output_format: OutputFormat | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Phrases | None = Field(None, max_length=limits.MAX_STOPS)

    def conversation(self, takes_images: bool) -> Conversation:
        # A proxy may have joined the blocks into one text.
        system = _BILLING_LINE.sub("", "\n".join(_texts(self.system, "system")))
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _as_messages(message, f"messages.{index}", takes_images)
        last: Json = messages[-1] if messages else {}
        # A last message of the assistant's is the beginning of the reply.
        continues = last.get("role") == "assistant" and not last["tool_calls"]
        if continues and not last["content"].strip():
            messages, continues = messages[:-1], False
        output = self.output_config.format or self.output_format
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        return Conversation(
            messages=messages,
            tools=as_tools([_read_tool(tool, index).function() for index, tool in enumerate(self.tools)]),
            tool_choice=self.tool_choice.tool_choice(),
            form=schema_form("output_config", output.definition) if output else None,
            template_variables=self.variables(thinking_variables(self.output_config.effort, thinks)),
            add_generation_prompt=not continues,
            continue_final_message=continues,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)


def _read_tool(values: Json, index: int) -> ClientTool:
    if (kind := values.get("type")) not in ("custom", None):
        raise RequestError(
            f"tools.{index}: {kind!r:.80} is one of Anthropic's own tools, which this server lacks"
        )
    return ClientTool.read(values, "tools", str(index))


def _as_messages(message: Json, where: str, takes_images: bool) -> Iterator[Json]:
    """Each result of a tool is a message of its own, and comes before the user's text."""
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise RequestError(
            f"{where}: the role must be user, assistant or system; got {role!r:.80}", "messages"
        )
    parts: list[Any] = []
    thoughts, calls, has_results = [], [], False
    for block in _blocks(message.get("content")):
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case "assistant", {
                "type": "tool_use",
                "id": str(call_id),
                "name": str(name),
                "input": dict(arguments),
            }:
                calls.append(call_message(call_id, name, arguments))
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                result, has_results = _result(block, where, takes_images), True
                yield {"role": "tool", "tool_call_id": call_id, "content": as_content(result)}
            case "user", {"type": "image"}:
                parts.append(_image(block, where))
            case _:
                parts += _texts([block], where)
    if role == "assistant":
        yield {
            "role": role,
            "content": "".join(parts),
            "reasoning": "".join(thoughts) or None,
            "tool_calls": calls,
        }
    elif parts or not has_results:
        yield {"role": role, "content": as_content(parts)}


def _result(result: Json, where: str, takes_images: bool) -> list[Any]:
    parts: list[Any] = []
    for block in _blocks(result.get("content") or ""):
        is_image = takes_images and isinstance(block, dict) and block.get("type") == "image"
        parts += [_image(block, where)] if is_image else _texts([block], where, is_result=True)
    if result.get("is_error"):
        parts[:1] = [f"Error: {parts[0]}"] if isinstance(parts[0], str) else ["Error:", parts[0]]
    return parts


def _image(block: Json, where: str) -> Json:
    match block.get("source"):
        case {"type": "base64", "data": str(data)}:  # The bytes tell their format.
            return image_part(f"data:;base64,{data}")
        case {"type": "url", "url": str(url)}:
            return image_part(url)
    raise RequestError(f"{where}: an image's source must be base64 or url; got {block!r:.80}", where)


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


def _texts(content: Any, where: str, is_result: bool = False) -> Iterator[str]:
    for block in _blocks(content):
        match block:
            case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
                yield text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                yield text
            case {"type": "image" | "document"} if is_result:
                yield in_place_of_media()
            case _:
                raise RequestError(
                    f"{where}: this block is incomplete, out of place, or not text: {block!r:.80}", where
                )
