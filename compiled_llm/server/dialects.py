"""How each API frames its events and its errors, which the transport must know without a reply."""

from compiled_llm.chat.conversation import Json
from compiled_llm.server.errors import ApiError


class Dialect:
    """That of OpenAI's completions, which the routes of no API use too."""

    end_of_stream = "data: [DONE]\n\n"

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def error_event(self, error: ApiError, num_earlier: int) -> Json:
        return self.error_body(error)

    def event_head(self, event: Json) -> str:
        return "data: "


class _NamedEvents(Dialect):
    end_of_stream = ""

    def event_head(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: "


class _Responses(_NamedEvents):
    def error_event(self, error: ApiError, num_earlier: int) -> Json:
        # The reference has these fields at the top, but clients raise only if they find them under "error".
        fields = {"code": error.code or str(error.status), "message": str(error), "param": error.param}
        return {"type": "error", "sequence_number": num_earlier, **fields, **error.body()}


class _Anthropic(_NamedEvents):
    def error_body(self, error: ApiError) -> Json:
        return error.anthropic_body()


OPENAI, RESPONSES, ANTHROPIC = Dialect(), _Responses(), _Anthropic()


def dialect_of(path: str) -> Dialect:
    return ANTHROPIC if path.startswith("/v1/messages") else RESPONSES if path == "/v1/responses" else OPENAI
