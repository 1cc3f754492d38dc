"""The routes that an engine answers."""

from collections.abc import Callable
from typing import NamedTuple

from compiled_llm.chat.conversation import Json
from compiled_llm.server import pooling
from compiled_llm.server.anthropic import handlers as anthropic
from compiled_llm.server.anthropic.protocol import CountBody, MessagesBody
from compiled_llm.server.bodies import Body
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.openai import handlers as openai
from compiled_llm.server.openai.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from compiled_llm.server.reply import Reply
from compiled_llm.server.responses import handlers as responses
from compiled_llm.server.responses.protocol import ResponsesBody


class Route(NamedTuple):
    # Takes the body and the tenant. It may take long, and is safe on any thread.
    handle: Callable[[Frontend, Json, int], Reply | Json]
    body: type[Body]
    summary: str


_GENERATING = {
    "/v1/completions": Route(openai.complete, CompletionBody, "Continue a text"),
    "/v1/chat/completions": Route(openai.chat, ChatBody, "Reply, in OpenAI's chat API"),
    "/v1/responses": Route(responses.respond, ResponsesBody, "Reply, in OpenAI's Responses API"),
    "/v1/messages": Route(anthropic.respond, MessagesBody, "Reply, in Anthropic's Messages API"),
}
GENERATING = tuple(_GENERATING)
_RERANK = Route(pooling.rerank, pooling.RerankBody, "Order documents by how well they fit a query")
_SCORE = Route(pooling.score, pooling.ScoreBody, "Score pairs of texts")
_POOLING = {
    "/v1/embeddings": Route(pooling.embed, pooling.EmbeddingBody, "Turn texts into vectors"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _RERANK),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    "/classify": Route(pooling.classify, pooling.ClassifyBody, "Classify texts"),
}
# Those that run the model.
RUNNING = (*_GENERATING, *_POOLING)
ROUTES = {
    **_GENERATING,
    **_POOLING,
    "/v1/messages/count_tokens": Route(anthropic.count_tokens, CountBody, "Count a conversation's tokens"),
    "/tokenize": Route(openai.tokenize, TokenizeBody, "Turn a text or a conversation into token ids"),
    "/detokenize": Route(openai.detokenize, DetokenizeBody, "Turn token ids into text"),
}
