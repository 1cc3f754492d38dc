"""The routes of a pooling model: OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's others."""

import base64
import struct
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from compiled_llm.chat.conversation import Json
from compiled_llm.engine.pooling import Pooler, PoolingJob
from compiled_llm.requests.inputs import RequestError, as_prompt_list
from compiled_llm.requests.outputs import RequestOutput
from compiled_llm.requests.pooling import PoolingParams
from compiled_llm.server import limits
from compiled_llm.server.bodies import Body, blaming
from compiled_llm.server.errors import ApiError
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.reply import Reply

# So many vectors, written as text, would hold up an event loop.
_MANY_TEXTS = 8


class PoolingBody(Body):
    ignored: ClassVar[Collection[str]] = ("user", "request_id")
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_LENGTH)

    def params(self) -> PoolingParams:
        return PoolingParams(
            **{name: getattr(self, name, None) for name in PoolingParams.__dataclass_fields__}
        )


class ClassifyBody(PoolingBody):
    input: Any


class EmbeddingBody(ClassifyBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None


class ScoreBody(PoolingBody):
    """The texts come as text_1 and text_2, or as queries and documents."""

    text_1: Any = None
    text_2: Any = None
    queries: Any = None
    documents: Any = None


class RerankBody(PoolingBody):
    query: str
    # Strings, or objects with a "text".
    documents: list[Any]
    # 0 is all.
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


class PoolingReply(Reply):
    id_prefix = "pool-"

    def __init__(self, model: str, job: PoolingJob[Any], write: Callable[[list[Any]], Json]) -> None:
        super().__init__(model, job.requests, streams=False)
        self._job, self._write = job, write

    def is_large(self, outputs: list[RequestOutput]) -> bool:
        return len(outputs) > _MANY_TEXTS

    def whole(self, outputs: list[RequestOutput]) -> Json:
        self._num_cached_tokens = {output.prompt_index: output.num_cached_tokens for output in outputs}
        for output in outputs:
            self._require_sound(output)
        usage = {"prompt_tokens": self.num_prompt_tokens, "total_tokens": self.num_prompt_tokens}
        written = self._write([each.outputs for each in self._job.read(outputs)])
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            **written,
            "usage": usage,
        }

    def _require_sound(self, output: RequestOutput) -> None:
        if (reason := output.outputs[0].finish_reason) == "abort":
            raise ApiError(503, "the request was aborted, as the engine went to sleep or changed its weights")
        if reason == "error":
            raise ApiError(500, f"the model's values for text {output.prompt_index} are not finite")

    def chunks(self, output: RequestOutput) -> Iterator[Json]:
        raise NotImplementedError("it never streams")

    def last_chunks(self) -> list[Json]:
        raise NotImplementedError("it never streams")


def embed(frontend: Frontend, values: Json, tenant: int) -> PoolingReply:
    body = EmbeddingBody.read(values)

    def encoded(vector: list[float]) -> Any:
        if body.encoding_format == "float":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

    def write(outputs: list[Any]) -> Json:
        return _listed([{"object": "embedding", "embedding": encoded(each.embedding)} for each in outputs])

    return _reply(frontend, body, tenant, Pooler.embed, {"input": body.input}, write)


def classify(frontend: Frontend, values: Json, tenant: int) -> PoolingReply:
    def write(outputs: list[Any]) -> Json:
        return _listed(
            [{"label": each.label, "probs": each.probs, "num_classes": each.num_classes} for each in outputs]
        )

    body = ClassifyBody.read(values)
    return _reply(frontend, body, tenant, Pooler.classify, {"input": body.input}, write)


def score(frontend: Frontend, values: Json, tenant: int) -> PoolingReply:
    def write(outputs: list[Any]) -> Json:
        return _listed([{"object": "score", "score": each.score} for each in outputs])

    body = ScoreBody.read(values)
    names = ("text_1", "text_2", "queries", "documents")
    texts = {name: given for name in names if (given := getattr(body, name)) is not None}
    if tuple(texts) not in (names[:2], names[2:]):
        raise RequestError("give text_1 and text_2, or queries and documents", "text_1")
    return _reply(frontend, body, tenant, Pooler.score, texts, write)


def rerank(frontend: Frontend, values: Json, tenant: int) -> PoolingReply:
    body = RerankBody.read(values)
    texts = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError('each of documents must be a string, or an object with a "text"', "documents")

    def write(outputs: list[Any]) -> Json:
        best = sorted(range(len(outputs)), key=lambda index: -outputs[index].score)[: body.top_n or None]
        results = [
            {"index": index, "relevance_score": outputs[index].score}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in best
        ]
        return {"results": results}

    return _reply(frontend, body, tenant, Pooler.score, {"query": body.query, "documents": texts}, write)


def _listed(entries: list[Json]) -> Json:
    return {"data": [{"index": index, **entry} for index, entry in enumerate(entries)]}


def _reply(
    frontend: Frontend,
    body: PoolingBody,
    tenant: int,
    make_job: Callable[..., PoolingJob[Any]],
    texts: Json,
    write: Callable[[list[Any]], Json],
) -> PoolingReply:
    """`texts` are the arguments of `make_job`, by their fields."""
    model, adapter = frontend.model(body)
    lists = {name: as_prompt_list(given) for name, given in texts.items()}
    for name, given in lists.items():
        if not 0 < len(given) <= limits.MAX_OUTPUTS:
            raise RequestError(f"{name} must have 1 to {limits.MAX_OUTPUTS} texts; got {len(given)}", name)
        # An object could name another tenant's cache_salt.
        if not all(isinstance(text, str | list) for text in given):
            raise RequestError(f"{name} must be a string, a list of token ids, or a list of either", name)
    first, *_, last = *lists.values(), *lists.values()
    # One query is tokenized again with each document.
    if len(first) == 1 and len(first[0]) * len(last) > frontend.config.max_request_bytes:
        raise RequestError(
            "the query, once for each document, is longer than max_request_bytes", next(iter(lists))
        )
    salt = f"{tenant}:{body.cache_salt or ''}"
    pooler = Pooler(frontend.requests, body.priority, adapter, salt, body.add_special_tokens)
    with blaming(type(body).model_fields, text=list(lists)[-1]):
        return PoolingReply(model, make_job(pooler, *lists.values(), body.params()), write)
