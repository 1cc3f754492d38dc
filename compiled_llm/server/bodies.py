"""What the bodies of all APIs share. An unknown field is refused, and null is the same as leaving one out."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from compilation.errors import suggest
from compiled_llm.chat.conversation import Json, Tool
from compiled_llm.engine.grammar_lark import lenient
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.sampling_params import SamplingParams
from compiled_llm.requests.structured_outputs import StructuredOutputsParams
from compiled_llm.server import limits

logger = logging.getLogger(__name__)

Phrases = Annotated[list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]], Field(fail_fast=True)]
# Otherwise a long list of wrong items costs an error object for each.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Objects = Annotated[list[Json], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Effort = Annotated[str, Field(pattern="^[a-z]{1,16}$")]

# Labels, and hints for OpenAI's own caches and billing.
OPENAI_LABELS = (
    *("user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    # vLLM's proxies send it to split prefill from decode. Here blocks are found by their contents.
    "kv_transfer_params",
)
# Transformers would take these as its own arguments. The first would let a client run a template of its own.
_RESERVED_VARIABLES = frozenset(
    (
        *("chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer", "tokenizer_kwargs"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask", "self"),
    )
)


def _whole_as_int(value: Any) -> Any:
    """Data frames export 12 as 12.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    # Fields that cannot change the reply, whatever their value.
    ignored: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {
            key: _whole_as_int(value)
            for key, value in values.items()
            if not (value is None or key in cls.ignored)
        }
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise RequestError(f"{key!a:.80} is not supported{suggest(key[:80], known)}", key[:80])
        return given

    @classmethod
    def read(cls, values: Any, *outer: str) -> Self:
        """`outer` is the path to the values inside their body."""
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
        path = [*outer, *map(str, error["loc"])]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, RequestError):
            raise RequestError(str(cause), ".".join(filter(None, [*path, cause.param])))
        raise RequestError(f"{'.'.join(path)}: {error['msg']}", ".".join(path))


class Body(Object):
    model: str | None = None


class Sampling(Object):
    """Fields that go to SamplingParams as they are, which checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop: Phrases | None = Field(None, max_length=limits.MAX_STOPS)
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: Phrases | None = Field(None, max_length=limits.MAX_BAD_WORDS)
    logit_bias: Json | None = None
    allowed_token_ids: TokenIds | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class GenerationBody(Body, Sampling):
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_LENGTH)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)

    def salt(self, tenant: int) -> str:
        """The engine's cache_salt. The number ends at the first colon, so no client can write another's."""
        return f"{tenant}:{self.cache_salt or ''}"

    def sampling_params(self, defaults: SamplingParams, **others: Any) -> SamplingParams:
        given = {name: value for name in Sampling.model_fields if (value := getattr(self, name)) is not None}
        return dataclasses.replace(defaults, **given | others)


class TemplateVariables(Object):
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json | None = None

    def variables(self, implied: Json) -> Json:
        """The client's own win over those that its other fields imply."""
        for name in _RESERVED_VARIABLES.intersection(self.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        return implied | self.chat_template_kwargs


def as_tools(functions: list[Json]) -> list[Tool]:
    """Leaves out what is None, and applies the limits."""
    if len(functions) > limits.MAX_TOOLS:
        raise RequestError(f"there are {len(functions)} tools; the limit is {limits.MAX_TOOLS}", "tools")
    limits.check_schema_length("tools", functions)
    return [Tool({key: value for key, value in each.items() if value is not None}) for each in functions]


def as_content(parts: list[str | Json]) -> str | list[Json]:
    """A message's, from texts and images."""
    if all(isinstance(part, str) for part in parts):
        return "\n".join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


@cache
def in_place_of_media() -> str:
    """For a tool's result. It stays in an agent's history, so a refusal would end the session for good."""
    logger.warning("A tool's result has an image or a file that the model cannot read, and it is told so.")
    return "[An image or a file was left out here, as you can read only text.]"


def schema_form(param: str, schema: Json, strict: bool = True) -> StructuredOutputsParams:
    limits.check_schema_length(param, schema)
    return StructuredOutputsParams(json=schema if strict else lenient(schema))


@contextlib.contextmanager
def blaming(fields: Collection[str], **field_of_name: str) -> Iterator[None]:
    """Gives a refusal the first field that its message names. The engine has its own names for some."""
    try:
        yield
    except RequestError as error:
        if error.param is None:
            named = (field_of_name.get(word, word) for word in re.findall(r"\w+", str(error)))
            error.param = next((name for name in named if name in fields), None)
        else:
            error.param = field_of_name.get(error.param, error.param)
        raise
