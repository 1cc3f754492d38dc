"""Gives each request an id, and tells the access log and the tracer how it went."""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from compiled_llm.config.logs import ACCESS_LOG
from compiled_llm.server.reply import Outcome

access_logger = logging.getLogger(ACCESS_LOG)

# What can stand as it is in a header, and in a line of text.
_PLAIN = re.compile(r"[\w.:/+@-]{1,128}", re.ASCII)
# As nginx logs it.
CLIENT_LEFT = 499
# Monitors ask for these every few seconds.
_POLLED = ("/health", "/metrics")
_MAX_LOGGED_LENGTH = 256


@dataclass(slots=True)
class Visit:
    scope: Scope
    headers: Headers
    request_id: str
    start_ns: int = field(default_factory=time.time_ns)
    seconds: float = 0.0
    # As the response began, unless the client left or the application raised before it had ended.
    status: int = CLIENT_LEFT
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def final_status(self) -> int:
        """A stream can fail after its status has been sent."""
        return self.outcome.error.status if self.outcome.error else self.status

    @property
    def is_routine(self) -> bool:
        return self.scope["path"] in _POLLED and self.status == 200


Observer = Callable[[Visit], None]


class Observed:
    def __init__(self, app: ASGIApp, observers: Sequence[Observer], root_path: str = "") -> None:
        self._app, self._observers, self._root_path = app, observers, root_path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Some proxies take the root path off, and some leave it on.
        if scope["path"].startswith(self._root_path + "/"):
            scope["path"] = scope["path"].removeprefix(self._root_path)
        headers, began, status = Headers(scope=scope), time.monotonic(), 0
        given = headers.get("x-request-id", "")
        visit = Visit(scope, headers, given if _PLAIN.fullmatch(given) else f"req_{uuid.uuid4().hex}")

        async def watched_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                # Anthropic's clients read the second.
                own = [(name, visit.request_id.encode()) for name in (b"x-request-id", b"request-id")]
                status, message = message["status"], {**message, "headers": [*message["headers"], *own]}
            elif not message.get("more_body"):
                visit.status, visit.outcome = status, message.get("outcome") or visit.outcome
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        except Exception:
            visit.status = 500
            raise
        finally:
            visit.seconds = time.monotonic() - began
            for observe in () if visit.is_routine else self._observers:
                observe(visit)


def log_access(visit: Visit, as_json: bool) -> None:
    """No query, prompt or error message is logged, since each may hold a user's text or key."""
    status, outcome, scope = visit.final_status, visit.outcome, visit.scope
    level = logging.ERROR if status >= 500 else logging.WARNING if status >= 400 else logging.INFO
    if not access_logger.isEnabledFor(level):
        return
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "client": (scope.get("client") or ["-"])[0],
        "method": scope["method"],
        "path": scope["path"],
        "status": status,
        "seconds": round(visit.seconds, 3),
        "request_id": visit.request_id,
        "key": scope.get("key_number"),
        **{
            name: getattr(outcome, name)
            for name in ("model", "prompt_tokens", "cached_tokens", "output_tokens", "finish_reason")
        },
        "error_param": outcome.error and outcome.error.param,
        "error_code": outcome.error and outcome.error.code,
    }
    shown = {
        name: value[:_MAX_LOGGED_LENGTH] if isinstance(value, str) else value
        for name, value in fields.items()
        if value is not None
    }
    if as_json:
        access_logger.log(level, "%s", json.dumps(shown))
        return
    words = [value if _PLAIN.fullmatch(str(value)) else json.dumps(value) for value in shown.values()]
    named = (f"{name}={word}" for name, word in list(zip(shown, words, strict=True))[5:])
    access_logger.log(level, "%s %s %s %s %s %s", *words[:5], " ".join(named))
