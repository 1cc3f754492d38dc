"""The forms that a prompt takes, and the error for a request that cannot be served."""

import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict


class RequestError(ValueError):
    """A request is refused. The engine and its other requests are unaffected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        # The parameter at fault, where it is not the first that the message names.
        self.param = param


class ContextLengthError(RequestError):
    """A prompt leaves no room for an output."""

    def __init__(self, message: str, num_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.num_tokens, self.limit = num_tokens, limit


class TextPrompt(TypedDict):
    prompt: str
    # Only prompts with the same salt share cached prefixes.
    cache_salt: NotRequired[str]
    # {"image": one or a list}. The prompt has the model's placeholder for each.
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    # Only handed back in the output.
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]
    # The output is a text of its own, so the space that some tokenizers put before a first word is dropped.
    begins_reply: NotRequired[bool]


Prompt = str | TextPrompt | TokensPrompt | list[int]


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def as_prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and is_integer(items[0]) else items


def absolute_if_folder(name: str | os.PathLike[str]) -> str:
    """It is read again later, or by a process that has another working directory."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.is_dir() else os.fspath(name)


def as_token_ids(name: str, values: Any) -> list[int]:
    """A new list of plain ints, from any collection or array of integers."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise RequestError(f"{name} must be a list of token ids; got {values!r:.80}")
    for value in values:
        if not is_integer(value):
            raise RequestError(f"{name} must hold only integers; got {value!r:.80}")
    return list(map(int, values))
