"""How a request picks its tokens, and when it ends."""

import dataclasses
import enum
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any, Self

from compilation.errors import suggest
from compiled_llm.requests.inputs import RequestError, as_token_ids, is_integer
from compiled_llm.requests.structured_outputs import StructuredOutputsParams, as_structured_outputs

_LOWEST_TEMPERATURE = 0.01
_LARGEST_BIAS = 100.0


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` yields: all so far, what is new, or one output at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """The fields are described in docs/generation.md. A request takes a checked copy when it is made."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    bad_words: list[str] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __new__(cls, **values: Any) -> Self:
        for name in values:
            _check_name(name)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        _check_name(name)
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        for name, default in _DEFAULT_FOR_NONE.items():
            if getattr(self, name) is None:
                setattr(self, name, default)
        self._check_distribution()
        self._check_ending()
        self._check_token_filters()
        self._check_structure()
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError(f"output_kind must be a RequestOutputKind; got {self.output_kind!r}")
        for name in ("logprobs", "prompt_logprobs"):
            self._check_integer(name, -1, optional=True)
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if getattr(self, name) not in (True, False):
                raise RequestError(f"{name} must be True or False; got {getattr(self, name)!r}")

    def clone(self) -> Self:
        """A copy that shares no list with this one, checked anew."""
        return dataclasses.replace(self)

    def _check_distribution(self) -> None:
        self._check_integer("n", 1, 16384)
        self._check_integer("top_k", -1)
        self._check_integer("seed", -(2**63), 2**64 - 1, optional=True)
        self._check_number("temperature", 0, 2)
        self._check_number("top_p", 0, 1)
        self._check_number("min_p", 0, 1)
        self._check_number("presence_penalty", -2, 2)
        self._check_number("frequency_penalty", -2, 2)
        self._check_number("repetition_penalty", 0, math.inf, above_low=True)
        if self.seed == -1:
            self.seed = None
        if self.temperature:
            self.temperature = max(self.temperature, _LOWEST_TEMPERATURE)
        elif self.n > 1:
            raise RequestError(f"n must be 1 at temperature 0, where all outputs are equal; got {self.n}")
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_ending(self) -> None:
        self._check_integer("max_tokens", 1, optional=True)
        self._check_integer("min_tokens", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        self.stop = _as_strings("stop", self.stop)
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True; use stop_token_ids instead")
        ids = self.stop_token_ids
        self.stop_token_ids = [] if ids is None else as_token_ids("stop_token_ids", ids)

    def _check_token_filters(self) -> None:
        self.bad_words = _as_strings("bad_words", self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = as_token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids must not be empty; None allows every token")
        if self.logit_bias is not None:
            self.logit_bias = _as_bias(self.logit_bias)

    def _check_structure(self) -> None:
        if self.structured_outputs is None:
            return
        self.structured_outputs = as_structured_outputs(self.structured_outputs)
        for name in ("ignore_eos", "min_tokens", "bad_words", "allowed_token_ids"):
            if getattr(self, name):
                raise RequestError(f"{name} cannot go with structured output: it may leave no token to pick")

    def _check_integer(self, name: str, low: int, high: float = math.inf, optional: bool = False) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        if not is_integer(value) or not low <= value <= high:
            allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise RequestError(f"{name} must be an integer {allowed}; got {value!r}")
        setattr(self, name, int(value))

    def _check_number(self, name: str, low: float, high: float, above_low: bool = False) -> None:
        value = getattr(self, name)
        if (
            not _is_number(value)
            or math.isinf(value)
            or not low <= value <= high
            or (above_low and value == low)
        ):
            allowed = f"above {low}" if above_low else f"of at least {low}"
            allowed += "" if high == math.inf else f" and at most {high}"
            raise RequestError(f"{name} must be a number {allowed}; got {value!r}")
        setattr(self, name, float(value))


# For max_tokens, None means no limit.
_DEFAULT_FOR_NONE = {
    field.name: field.default
    for field in dataclasses.fields(SamplingParams)
    if field.default is not None and field.name != "max_tokens"
}


def _check_name(name: str) -> None:
    known = SamplingParams.__dataclass_fields__
    if name not in known:
        raise RequestError(f"unknown sampling parameter {name!r}{suggest(name, known)}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and _fits_float(value)


def _fits_float(value: numbers.Real) -> bool:
    try:
        return not math.isnan(value)
    except OverflowError:
        return False


def _as_strings(name: str, value: Any) -> list[str]:
    strings = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(item, str) and item for item in strings):
        raise RequestError(f"{name} must be a string or a list of strings, none empty; got {value!r:.80}")
    return list(strings)


def _as_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or not all(map(_is_number, value.values())):
        raise RequestError(f"logit_bias must map token ids to numbers; got {value!r:.80}")
    # Keys that came through JSON are strings.
    keys = [int(key) if isinstance(key, str) and re.fullmatch(r"-?\d{1,18}", key) else key for key in value]
    amounts = [min(max(float(amount), -_LARGEST_BIAS), _LARGEST_BIAS) for amount in value.values()]
    return dict(zip(as_token_ids("the keys of logit_bias", keys), amounts, strict=True))
