"""The body of a request, and its tools."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic import Field

from compiled_llm.chat.conversation import Json, Tool, ToolChoice
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import StructuredOutputsParams
from compiled_llm.server import limits
from compiled_llm.server.bodies import (
    OPENAI_LABELS,
    Effort,
    GenerationBody,
    Object,
    Objects,
    TemplateVariables,
    ToolName,
    as_tools,
    schema_form,
)

logger = logging.getLogger(__name__)

# Codex offers these in every request. They run on OpenAI's side, so the model is not told of them.
_HOSTED = ("web_search", "web_search_preview", "image_generation", "tool_search")
_HINTS = ("allowed_callers", "defer_loading", "output_schema")


class Reasoning(Object):
    ignored = ("summary", "generate_summary", "context")
    effort: Effort | None = None


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    # BaseModel has a method of this name.
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool = True


class Text(Object):
    ignored = ("verbosity",)
    format: TextFormat = TextFormat()

    def form(self) -> StructuredOutputsParams | None:
        kind, schema = self.format.type, self.format.definition
        if (kind == "json_schema") != (schema is not None):
            raise RequestError(
                "text.format must have a schema if its type is json_schema, and only then", "text"
            )
        if schema is not None:
            return schema_form("text", schema, self.format.strict)
        return StructuredOutputsParams(json_object=True) if kind == "json_object" else None


class _FunctionTool(Object):
    ignored = _HINTS
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def function(self) -> Json:
        return self.model_dump(exclude={"type"})


class _InputFormat(Object):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(Object):
    ignored = _HINTS
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: _InputFormat = _InputFormat()

    def function(self) -> Json:
        """Open models know only functions, so it becomes one that takes a string."""
        text: Json = {"type": "string"}
        syntax, grammar = self.format.syntax, self.format.definition
        if grammar and syntax == "regex":
            text["pattern"] = f"^(?:{grammar})$"
        elif grammar:
            text["description"] = f"Text that follows this Lark grammar:\n{grammar}"
        schema = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        return {
            "name": self.name,
            "description": self.description,
            "parameters": schema,
            "strict": "pattern" in text or None,
        }


class _Namespace(Object):
    ignored = ("description",)
    type: Literal["namespace"]
    name: ToolName
    tools: Objects = Field(max_length=limits.MAX_TOOLS)


class _AddedTools(Object):
    ignored = ("type", "role", "id", "status")
    tools: Objects = Field(max_length=limits.MAX_TOOLS)


def adds_tools(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "additional_tools"


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: Any) -> str:
    """A tool's name as the model knows it. Codex's prompts name the tools in "functions" without that."""
    return f"{str(namespace).rstrip('_')}__{name}" if namespace and namespace != "functions" else name


class ResponsesBody(GenerationBody, TemplateVariables):
    # max_tool_calls counts only hosted tools.
    ignored = (*OPENAI_LABELS, "client_metadata", "stream_options", "max_tool_calls", "storage_routing")
    # Text, or a list of items.
    input: Any = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json = Field({}, max_length=64)
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Objects = Field([], max_length=limits.MAX_TOOLS)
    # "none", "auto", "required", or an object that names tools.
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([], max_length=64)
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False

    def offered_tools(self) -> list[Json]:
        return [tool for tool in self.tools if tool.get("type") not in _HOSTED]

    def read_tools(self, items: list[Any]) -> tuple[list[Tool], dict[str, Callee]]:
        """The tools for the model, and the client's own by the model's names."""
        found = list(_read_tools(self.tools, "tools"))
        # Codex sends its tools among the items. A later definition replaces an earlier one.
        added = {
            function["name"]: (function, callee)
            for index, item in enumerate(items)
            if adds_tools(item)
            for function, callee in _read_tools(
                _AddedTools.read(item, f"input.{index}").tools, f"input.{index}.tools"
            )
        }
        found = [*(each for each in found if each[0]["name"] not in added), *added.values()]
        callees = {function["name"]: callee for function, callee in found}
        return as_tools([function for function, _ in found]), callees

    def read_tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case "none" | "auto" | "required" as mode:
                return ToolChoice(mode, None, self.parallel_tool_calls)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                return ToolChoice(mode, tuple(map(_named, tools)), self.parallel_tool_calls)
        return ToolChoice("required", (_named(self.tool_choice),), several=False)


def _read_tools(tools: list[Json], where: str) -> Iterator[tuple[Json, Callee]]:
    limits.check_schema_length(where, tools)
    for index, tool in enumerate(tools):
        if tool.get("type") in _HOSTED:
            _warn_of_hosted(tool["type"])
            continue
        group = _Namespace.read(tool, f"{where}.{index}") if tool.get("type") == "namespace" else None
        for values in group.tools if group else [tool]:
            each = _read_tool(values, f"{where}.{index}")
            callee = Callee(each.name, group.name if group else None, each.type == "custom")
            yield each.function() | {"name": flat_name(callee.name, callee.namespace)}, callee


def _read_tool(values: Json, where: str) -> _FunctionTool | _CustomTool:
    if (kind := values.get("type")) not in ("function", "custom"):
        raise RequestError(
            f"a tool's type must be function, custom or namespace; got {kind!r:.80}", f"{where}.type"
        )
    return (_FunctionTool if kind == "function" else _CustomTool).read(values, where)


def _named(choice: Any) -> str:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return flat_name(name, choice.get("namespace"))
    raise RequestError(
        "tool_choice must be 'none', 'auto', 'required', {'type': 'function', 'name': ...} or allowed_tools",
        "tool_choice",
    )


@cache
def _warn_of_hosted(kind: str) -> None:
    logger.warning(
        "A client offers the hosted tool %s, which this server lacks; the model is not told of it.", kind
    )
