"""Failures, and the shapes that each API gives them."""

import logging
from typing import Any

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.chat.conversation import Json
from compiled_llm.requests.inputs import ContextLengthError, RequestError

logger = logging.getLogger(__name__)

# In OpenAI's shape, and in Anthropic's.
_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "not_found_error"),
    413: ("BadRequestError", "request_too_large"),
    429: ("RateLimitError", "rate_limit_error"),
    500: ("InternalServerError", "api_error"),
    503: ("ServiceUnavailableError", "api_error"),
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        anthropic_message: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self._anthropic_message = anthropic_message
        # A stream to answer with, in place of the status.
        self.events: list[Json] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self), self.param, self.code, self._anthropic_message)

    def body(self) -> Json:
        kind, _ = _TYPES.get(self.status, _TYPES[400])
        return {
            "error": {
                "message": str(self),
                "type": kind,
                "param": self.param,
                "code": self.code or self.status,
            }
        }

    def anthropic_body(self) -> Json:
        _, kind = _TYPES.get(self.status, _TYPES[400])
        return {"type": "error", "error": {"type": kind, "message": self._anthropic_message or str(self)}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        # Clients look for these openings, and then shorten the conversation.
        return ApiError(
            400,
            f"This model's maximum context length is {error.limit} tokens: {error}",
            error.param,
            "context_length_exceeded",
            f"prompt is too long: {error.num_tokens} tokens > {error.limit - 1} maximum; {error}",
        )
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param)
    if isinstance(error, EngineDeadError):
        return ApiError(503, str(error))
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the details")
