"""Writes a reply as output items, and as the events that build them."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from compiled_llm.chat.conversation import Event, Json, read_arguments
from compiled_llm.server.dialects import RESPONSES
from compiled_llm.server.errors import ApiError
from compiled_llm.server.reply import BlockReply, Outcome, StartedChat, new_call_id
from compiled_llm.server.responses.protocol import Callee, ResponsesBody

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_ECHOED = (
    *("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "temperature"),
    *("top_p", "tool_choice", "parallel_tool_calls", "truncation", "background"),
)


class ResponsesReply(BlockReply):
    id_prefix, dialect = "resp_", RESPONSES

    def __init__(self, body: ResponsesBody, chat: StartedChat, callees: dict[str, Callee]) -> None:
        super().__init__(chat, body.stream)
        self._stores, self._callees = body.store, callees
        self._empty = _empty_response(body, self.id, chat.model)
        self._numbers = itertools.count()
        self._output: list[Json] = []
        # The open item, as it was when it was added.
        self._item: Json = {}

    def last_chunks(self) -> list[Json]:
        response = self._final()
        return [self._event(response["status"], response=response)]

    def failure_chunks(self, error: ApiError) -> list[Json]:
        opening = [] if self._has_begun else list(self._opening())
        return [*opening, *_failure(self._response("failed"), error, next(self._numbers))]

    def outcome(self, error: ApiError | None = None) -> Outcome:
        return super().outcome(error)._replace(record=self._final() if self._stores and not error else None)

    def _opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _begin_block(self, first: Event) -> Iterator[Json]:
        fields: Json
        if first.kind == "call":
            name, namespace, is_custom = self._callees.get(first.text, Callee(first.text))
            fields = (
                {"type": "custom_tool_call", "input": ""}
                if is_custom
                else {"type": "function_call", "arguments": ""}
            )
            fields |= {"call_id": new_call_id(), "name": name} | (
                {"namespace": namespace} if namespace else {}
            )
        elif first.kind == "text":
            fields = {"type": "message", "role": "assistant", "content": []}
        else:
            fields = {"type": "reasoning", "summary": [], "content": []}
        # The store finds an item's response by the middle of its id.
        item_id = f"{_ID_PREFIXES[fields['type']]}_{self.id.removeprefix(self.id_prefix)}_{len(self._output)}"
        self._item = {"id": item_id, **fields, "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if first.kind != "call":
            yield self._item_event("content_part.added", content_index=0, part=_part(first, ""))

    def _extend_block(self, first: Event, piece: str) -> Iterator[Json]:
        if first.kind != "call":
            yield self._text_event(first, "delta", delta=piece)
        elif "arguments" in self._item:
            yield self._item_event("function_call_arguments.delta", delta=piece)
        else:
            # The input is held back, but clients and proxies give up on a stream that stays silent.
            yield self._item_event("custom_tool_call_input.delta", delta="")

    def _end_block(self, first: Event, text: str, is_whole: bool) -> Iterator[Json]:
        fields: Json
        if first.kind != "call":
            fields = {"content": [_part(first, text)]}
            yield self._text_event(first, "done", text=text)
            yield self._item_event("content_part.done", content_index=0, part=_part(first, text))
        elif "arguments" in self._item:
            fields = {"arguments": text}
            yield self._item_event("function_call_arguments.done", name=self._item["name"], **fields)
        else:
            value = read_arguments(text).get("input")
            fields = {"input": value if isinstance(value, str) else text}
            yield self._item_event("custom_tool_call_input.delta", delta=fields["input"])
            yield self._item_event("custom_tool_call_input.done", **fields)
        item = self._item | fields | {"status": "completed" if is_whole else "incomplete"}
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _final(self) -> Json:
        usage = {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.num_thought_tokens},
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
        }
        if self._finish_reason == "length":
            return self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Json:
        return self._empty | {"status": status, "output": self._output[:], **fields}

    def _text_event(self, first: Event, stage: str, **fields: Any) -> Json:
        if first.kind == "thought":
            return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _item_event(self, event: str, /, **fields: Any) -> Json:
        return self._event(event, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def refusal_events(body: ResponsesBody, model: str, error: ApiError) -> list[Json]:
    response = _empty_response(body, ResponsesReply.id_prefix + uuid.uuid4().hex, model)
    created = {"type": "response.created", "sequence_number": 0, "response": response}
    return [created, *_failure(response, error, 1)]


def _failure(response: Json, error: ApiError, number: int) -> list[Json]:
    code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
    failed = response | {"status": "failed", "error": {"code": code, "message": str(error)}}
    return [
        RESPONSES.error_event(error, number),
        {"type": "response.failed", "sequence_number": number + 1, "response": failed},
    ]


def _empty_response(body: ResponsesBody, response_id: str, model: str) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        **{name: getattr(body, name) for name in _ECHOED},
        "tools": body.offered_tools(),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": {"type": "text"} | body.text.format.model_dump(by_alias=True, exclude_unset=True)},
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
    }


def _part(first: Event, text: str) -> Json:
    if first.kind == "thought":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
