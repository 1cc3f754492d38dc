"""The bodies of requests."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

from pydantic import Field

from compiled_llm.chat.conversation import Conversation, Json, ToolChoice, thinking_variables
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import StructuredOutputsParams, as_structured_outputs
from compiled_llm.server import limits
from compiled_llm.server.bodies import (
    OPENAI_LABELS,
    Body,
    Effort,
    GenerationBody,
    Object,
    Objects,
    TemplateVariables,
    TokenIds,
    ToolName,
    as_tools,
    schema_form,
)


class StreamOptions(Object):
    ignored = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Object):
    name: str | None = None
    description: str | None = None
    # BaseModel has a method of this name.
    definition: Json = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(Object):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(Object):
    ignored = ("cache_control",)
    type: Literal["function"]
    function: Function


class ChoicesBody(GenerationBody):
    ignored: ClassVar[Collection[str]] = (*OPENAI_LABELS, "metadata", "store", "prediction", "request_id")
    n: int = Field(1, le=limits.MAX_N)
    max_tokens: int | None = None
    prompt_logprobs: int | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Json | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def structure(self) -> StructuredOutputsParams | None:
        kind, named = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (named is not None):
            raise RequestError("response_format must have a json_schema if that is its type, and only then")
        if self.structured_outputs is not None:
            if kind != "text":
                raise RequestError("response_format and structured_outputs exclude each other; keep one")
            limits.check_schema_length("structured_outputs", self.structured_outputs)
            return as_structured_outputs(self.structured_outputs)
        if named is not None:
            return schema_form("response_format", named.definition, named.strict)
        return StructuredOutputsParams(json_object=True) if kind == "json_object" else None


class CompletionBody(ChoicesBody):
    # Text, token ids, or a list of either.
    prompt: Any
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    # Some clients always send these defaults.
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TemplateFields(TemplateVariables):
    tools: list[FunctionTool] = Field([], max_length=limits.MAX_TOOLS)
    # "none", "auto", "required", or an object that names functions.
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None

    def conversation(self, messages: list[Json], form: StructuredOutputsParams | None = None) -> Conversation:
        return Conversation(
            messages=messages,
            tools=as_tools([tool.function.model_dump() for tool in self.tools]),
            tool_choice=self._tool_choice(),
            form=form,
            template_variables=self.variables(thinking_variables(self.reasoning_effort)),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case "none" | "auto" | "required" as mode:
                return ToolChoice(mode, None, self.parallel_tool_calls)
            case {"type": "function"}:
                return ToolChoice("required", (_function_name(self.tool_choice),), several=False)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
            }:
                return ToolChoice(mode, tuple(map(_function_name, tools)), self.parallel_tool_calls)
        raise RequestError(
            "tool_choice must be 'none', 'auto', 'required', a function or allowed_tools", "tool_choice"
        )


class ChatBody(ChoicesBody, TemplateFields):
    ignored = (*ChoicesBody.ignored, "verbosity")
    messages: Objects
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False
    include_reasoning: bool = True
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)


class TokenizeBody(Body, TemplateFields):
    prompt: str | None = None
    messages: Objects | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: TokenIds


def _function_name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise RequestError(
        "tool_choice names a tool as {'type': 'function', 'function': {'name': ...}}", "tool_choice"
    )
