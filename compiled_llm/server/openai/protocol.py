"""The bodies of requests. An unknown field is refused, and null is the same as leaving a field out."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from compilation.errors import suggest
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.sampling_params import SamplingParams
from compiled_llm.requests.structured_outputs import StructuredOutputsParams, as_structured_outputs
from compiled_llm.server import limits

Json = dict[str, Any]
_Phrase = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
# Otherwise a long list of wrong items costs an error object for each.
_TokenIds = Annotated[list[int], Field(fail_fast=True)]
_Objects = Annotated[list[Json], Field(fail_fast=True)]


def _whole_as_int(value: Any) -> Any:
    """Data frames export 12 as 12.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {key: _whole_as_int(value) for key, value in values.items() if value is not None}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise RequestError(f"{key!a:.80} is not supported{suggest(key[:80], known)}", key[:80])
        return given


class Body(_Object):
    model: str | None = None

    @classmethod
    def read(cls, values: Json) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
        path = [str(part) for part in error["loc"]]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, RequestError):
            raise RequestError(str(cause), ".".join([*path, cause.param or ""]))
        raise RequestError(f"{'.'.join(path)}: {error['msg']}", ".".join(path))


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(_Object):
    name: str | None = None
    description: str | None = None
    # BaseModel has a method of this name.
    definition: Json = Field(alias="schema")
    strict: bool = True


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(_Object):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class _Sampling(_Object):
    """Fields that go to SamplingParams as they are, which checks their ranges."""

    n: int = Field(1, le=limits.MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop: list[_Phrase] | None = Field(None, max_length=limits.MAX_STOPS)
    stop_token_ids: _TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: list[_Phrase] | None = Field(None, max_length=limits.MAX_BAD_WORDS)
    logit_bias: Json | None = None
    allowed_token_ids: _TokenIds | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class GenerationBody(Body, _Sampling):
    max_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Json | None = None
    priority: int = 0
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_LENGTH)
    # Labels of the client's own, which change no result.
    user: str | None = None
    metadata: Json | None = None

    def salt(self, tenant: int) -> str:
        """The engine's cache_salt. The number ends at the first colon, so no client can write another's."""
        return f"{tenant}:{self.cache_salt or ''}"

    def sampling_params(self, defaults: SamplingParams, **others: Any) -> SamplingParams:
        given = {name: value for name in _Sampling.model_fields if (value := getattr(self, name)) is not None}
        return dataclasses.replace(defaults, **given | others)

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
            limits.check_schema_length("response_format", named.definition)
            return StructuredOutputsParams(json=named.definition)
        return StructuredOutputsParams(json_object=True) if kind == "json_object" else None


class CompletionBody(GenerationBody):
    # Text, token ids, or a list of either.
    prompt: Any
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    # Some clients always send this default.
    best_of: Literal[1] = 1


class TemplateFields(_Object):
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}


class ChatBody(GenerationBody, TemplateFields):
    messages: _Objects
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    # "none", "auto", "required", or an object that names a function.
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    store: Literal[False] = False


class TokenizeBody(Body, TemplateFields):
    prompt: str | None = None
    messages: _Objects | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: _TokenIds
