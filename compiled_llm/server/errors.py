"""Failures in OpenAI's error shape."""

import logging
from typing import Any

from compiled_llm.api.step_thread import EngineDeadError
from compiled_llm.requests.inputs import RequestError

logger = logging.getLogger(__name__)

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self), self.param)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "BadRequestError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param)
    if isinstance(error, EngineDeadError):
        return ApiError(503, str(error))
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the details")
