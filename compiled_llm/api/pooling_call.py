"""The arguments of `embed`, `classify` and `score`, which both APIs share."""

import dataclasses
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
        for where, given, known in (
            (self.method, options, _OPTIONS),
            ("tokenization_kwargs", tokenization, _TOKENIZATION),
        ):
            for name in given.keys() - set(known):
                raise RequestError(f"{where} has no argument {name!r}{suggest(name, known)}")
        limit = (tokenization.get("max_length") or -1) if tokenization.get("truncation") else None
        fields = {"truncate_prompt_tokens": tokenization.get("truncate_prompt_tokens", limit)} | options
        changes = {name: fields[name] for name in _FIELDS if fields.get(name) is not None}

        def changed(params: Any) -> Any:
            return dataclasses.replace(params, **changes) if isinstance(params, PoolingParams) else params

        params = options.get("pooling_params") or PoolingParams()
        pooler = Pooler(
            factory,
            options.get("priority") or 0,
            adapters.hold(options.get("lora_request")),
            add_special_tokens=tokenization.get("add_special_tokens", True),
        )
        params = list(map(changed, params)) if isinstance(params, list | tuple) else changed(params)
        return getattr(pooler, self.method)(*self.texts, params)
