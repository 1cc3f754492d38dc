"""The arguments of `embed`, `classify` and `score`, which both APIs share."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from compilation.errors import suggest
from compiled_llm.config import forks
from compiled_llm.engine.adapters import Adapters
from compiled_llm.engine.request_factory import RequestFactory
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.pooling import PoolingParams

if TYPE_CHECKING:
    from compiled_llm.engine.pooling import PoolingJob

_FIELDS = [field.name for field in dataclasses.fields(PoolingParams)]
_OPTIONS = ("pooling_params", "priority", "lora_request", "tokenization_kwargs", *_FIELDS)
_TOKENIZATION = ("add_special_tokens", "truncate_prompt_tokens", "truncation", "max_length")


class PoolingCall(NamedTuple):
    method: Literal["embed", "classify", "score"]
    texts: list[Any]
    # Those of `_OPTIONS`. A field of PoolingParams replaces the one in `pooling_params`.
    options: dict[str, Any]

    @forks.unsafe_to_fork()
    def make_job(self, factory: RequestFactory, adapters: Adapters) -> "PoolingJob[Any]":
        from compiled_llm.engine.pooling import Pooler  # Imports NumPy.

        options, tokenization = self.options, self.options.get("tokenization_kwargs") or {}
        if not isinstance(tokenization, Mapping):
            raise RequestError(f"tokenization_kwargs must be a dict; got {tokenization!r:.80}")
        for where, given, known in (
            (self.method, options, _OPTIONS),
            ("tokenization_kwargs", tokenization, _TOKENIZATION),
        ):
            for name in given.keys() - set(known):
                raise RequestError(f"{where} has no argument {name!r}{suggest(name, known)}")
        if not isinstance(add_special_tokens := tokenization.get("add_special_tokens", True), bool):
            raise RequestError(f"add_special_tokens must be a bool; got {add_special_tokens!r:.80}")
        changes = {name: options[name] for name in _FIELDS if options.get(name) is not None}
        if (limit := _limit_of(tokenization)) is not None:
            changes.setdefault("truncate_prompt_tokens", limit)

        def changed(params: Any) -> Any:
            return dataclasses.replace(params, **changes) if isinstance(params, PoolingParams) else params

        params = options.get("pooling_params") or PoolingParams()
        pooler = Pooler(
            factory,
            options.get("priority") or 0,
            adapters.hold(options.get("lora_request")),
            add_special_tokens=add_special_tokens,
        )
        params = list(map(changed, params)) if isinstance(params, list | tuple) else changed(params)
        return getattr(pooler, self.method)(*self.texts, params)


def _limit_of(tokenization: Mapping[str, Any]) -> int | None:
    """As in Transformers, a `max_length` alone asks for truncation."""
    truncation, length = tokenization.get("truncation"), tokenization.get("max_length")
    if truncation not in (None, True, False, "longest_first", "do_not_truncate"):
        raise RequestError(
            f"truncation must be a bool, longest_first or do_not_truncate; got {truncation!r:.80}"
        )
    if (limit := tokenization.get("truncate_prompt_tokens")) is not None:
        return limit
    if truncation in (False, "do_not_truncate"):
        return None
    return -1 if truncation and length is None else length
