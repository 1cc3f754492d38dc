"""Makes the requests of `embed`, `classify` and `score`, and reads their results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from compilation.errors import suggest
from compiled_llm.engine.adapters import HeldAdapter
from compiled_llm.engine.pooling_texts import Tokens, as_numbers, count_prompt_tokens, tokenize
from compiled_llm.engine.request import Request
from compiled_llm.engine.request_factory import RequestFactory
from compiled_llm.requests.inputs import ContextLengthError, RequestError, as_prompt_list, as_token_ids
from compiled_llm.requests.outputs import RequestOutput
from compiled_llm.requests.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from model_executor.models.pooling.detection import wrong_dimensions

T = TypeVar("T")
Params = PoolingParams | Sequence[PoolingParams] | None
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normalize": lambda x: x / max(float(x @ x) ** 0.5, 1e-12),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
    "identity": lambda x: x,
}


class PoolingJob(NamedTuple, Generic[T]):
    requests: list[Request]
    # Takes the requests' outputs, in any order.
    read: Callable[[Iterable[RequestOutput]], list[PoolingRequestOutput[T]]]


@dataclass(frozen=True)
class Pooler:
    """The work of one call. It touches nothing of the running engine, so a refusal leaves nothing to undo."""

    factory: RequestFactory
    priority: int = 0
    adapter: HeldAdapter | None = None
    cache_salt: str | None = None
    add_special_tokens: bool = True

    def embed(self, prompts: Any, params: Params) -> PoolingJob[EmbeddingOutput]:
        self.factory.require_task("embed", "embed")
        texts = [(prompt, None) for prompt in as_prompt_list(prompts)]
        return self._job(texts, params, lambda vector: EmbeddingOutput(vector.tolist()))

    def classify(self, prompts: Any, params: Params) -> PoolingJob[ClassificationOutput]:
        labels = self.factory.require_task("classify", "classify").labels

        def output(probs: np.ndarray) -> ClassificationOutput:
            return ClassificationOutput(
                probs.tolist(), labels.get(str(probs.argmax()), f"LABEL_{probs.argmax()}")
            )

        return self._job([(prompt, None) for prompt in as_prompt_list(prompts)], params, output)

    def score(self, queries: Any, documents: Any, params: Params) -> PoolingJob[ScoringOutput]:
        """One query with each document, or each query with its own. An embedder gives their cosine."""
        pooling = self.factory.require_task("score", "embed", "classify")
        queries, documents = as_prompt_list(queries), as_prompt_list(documents)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"there are {len(queries)} queries for {len(documents)} documents; give one, or one each"
            )
        if pooling.task == "embed":
            return self._cosines(queries, documents, params)
        if pooling.width != 1:
            raise RequestError(
                f"score needs a model with one label, and this has {pooling.width}; use classify"
            )
        for text in (*queries, *documents):
            if not isinstance(text, str):
                raise RequestError(f"a reranker's queries and documents must be strings; got {text!r:.80}")
        pairs = [(queries[index % len(queries)], document) for index, document in enumerate(documents)]
        return self._job(pairs, params, lambda vector: ScoringOutput(float(vector[0])))

    def _cosines(self, queries: list[Any], documents: list[Any], params: Params) -> PoolingJob[ScoringOutput]:
        if isinstance(params, list | tuple):
            raise RequestError("an embedder's score takes one pooling_params for all texts")
        job = self._job([(text, None) for text in (*queries, *documents)], params, _ACTIVATIONS["normalize"])

        def read(outputs: Iterable[RequestOutput]) -> list[PoolingRequestOutput[ScoringOutput]]:
            vectors = job.read(outputs)
            pairs = [
                (vectors[index % len(queries)], each) for index, each in enumerate(vectors[len(queries) :])
            ]
            return [
                PoolingRequestOutput(
                    second.request_id,
                    ScoringOutput(float(first.outputs @ second.outputs)),
                    first.prompt_token_ids + second.prompt_token_ids,
                    first.num_cached_tokens + second.num_cached_tokens,
                )
                for first, second in pairs
            ]

        return PoolingJob(job.requests, read)

    def _job(
        self, texts: Sequence[tuple[Any, str | None]], params: Params, convert: Callable[[np.ndarray], T]
    ) -> PoolingJob[T]:
        each: Any = params if isinstance(params, list | tuple) else [params or PoolingParams()] * len(texts)
        if len(each) != len(texts):
            raise RequestError(
                f"pooling_params has {len(each)} entries for {len(texts)} texts; give one, or one each"
            )
        requests = []
        for index, (prompt, pair) in enumerate(texts):
            try:
                requests.append(self._request(index, prompt, pair, each[index]))
            except RequestError as error:
                error.args = (f"text {index}: {error}",) if len(texts) > 1 else error.args
                raise

        def read(outputs: Iterable[RequestOutput]) -> list[PoolingRequestOutput[T]]:
            return [
                PoolingRequestOutput(
                    output.request_id,
                    convert(self._finish(requests[output.prompt_index], output, each[output.prompt_index])),
                    output.prompt_token_ids,
                    output.num_cached_tokens,
                )
                for output in sorted(outputs, key=lambda output: output.prompt_index)
            ]

        return PoolingJob(requests, read)

    def _finish(self, request: Request, output: RequestOutput, params: PoolingParams) -> np.ndarray:
        pooling = self.factory.pooling
        assert pooling is not None
        if request.pooled is None:
            cause = (
                "its values are not finite"
                if output.outputs[0].finish_reason == "error"
                else "it was aborted"
            )
            raise RuntimeError(f"text {output.prompt_index} has no result, as {cause}")
        vector = request.pooled[: params.dimensions or pooling.dimensions or pooling.truncate_dim]
        choices = (params.use_activation, params.normalize, pooling.use_activation)
        activates = next(choice for choice in choices if choice is not None)
        return _ACTIVATIONS[pooling.activation](vector) if activates else vector

    def _request(self, index: int, prompt: Any, pair: str | None, params: PoolingParams) -> Request:
        pooling, longest = self.factory.pooling, self.factory.longest_text
        assert pooling is not None
        if not isinstance(params, PoolingParams):
            raise RequestError(f"pooling_params must be a PoolingParams; got {params!r:.80}")
        if params.dimensions and (problem := wrong_dimensions(pooling, params.dimensions)):
            raise RequestError(problem, "dimensions")
        if (
            limit := longest if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens or 0
        ) > longest:
            raise RequestError(
                f"truncate_prompt_tokens must be at most {longest}, the most that a text may have"
            )
        if (name := params.prompt_name) is not None and name not in pooling.prompts:
            known = f"it has {', '.join(pooling.prompts) or 'none'}{suggest(name[:80], pooling.prompts)}"
            raise RequestError(f"prompt_name {name!r:.80} is not among the model's prompts; {known}")
        prompt, salt = _unwrapped(prompt)
        first_pooled = 0
        if isinstance(prompt, str):
            tokenizer = self.factory.tokenizer_for("a text")
            prefix = pooling.prompts.get(name or pooling.default_prompt or "", "")
            if pooling.lower_case:
                prefix, prompt, pair = prefix.lower(), prompt.lower(), pair and pair.lower()
            tokens = tokenize(tokenizer, prefix + prompt, pair, limit or None, self.add_special_tokens)
            if prefix and not pooling.pools_prompt:
                first_pooled = count_prompt_tokens(tokenizer, prefix, self.add_special_tokens)
        elif name is not None:
            raise RequestError("prompt_name needs a text, not token ids")
        else:
            tokens = Tokens(as_token_ids("a text that is no string", prompt)[: limit or None])
        if len(tokens.ids) <= first_pooled:
            raise RequestError("the text is empty; it needs at least one token")
        if len(tokens.ids) > longest:
            raise ContextLengthError(
                f"the text has {len(tokens.ids)} tokens, but at most {longest} fit max_model_len and the "
                "cache; shorten it, or set truncate_prompt_tokens to -1",
                len(tokens.ids),
                longest,
            )
        self.factory.check_ids("the text", tokens.ids)
        numbers = as_numbers(tokens, pooling.encoder)
        return self.factory.create_pooled(
            tokens.ids, numbers, first_pooled, self.priority, index, self.adapter, salt or self.cache_salt
        )


def _unwrapped(prompt: Any) -> tuple[Any, str | None]:
    """The text or the token ids of a prompt in any of its forms, and its cache_salt."""
    if not isinstance(prompt, Mapping):
        return prompt, None
    if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise RequestError(f"unknown prompt key {unknown.pop()!r:.80}")
    return prompt.get("prompt_token_ids", prompt.get("prompt")), prompt.get("cache_salt")
