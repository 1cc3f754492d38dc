"""Keeps responses for `previous_response_id`. It is outside the replicas, so any can continue one."""

import asyncio
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from starlette.types import Message, Send

from compiled_llm.chat.conversation import Json
from compiled_llm.server.errors import ApiError
from compiled_llm.server.large_json import Writer, paced
from compiled_llm.server.limits import LARGE_BODY, parse_object
from compiled_llm.server.responses.items import as_items
from compiled_llm.server.service import Service

PATH = "/v1/responses"


class _Entry(NamedTuple):
    """All as JSON, so that its size is known."""

    response: bytes
    # Every item before the output, with commas between them.
    inputs: bytes
    # By id.
    outputs: dict[str, bytes]

    @property
    def size(self) -> int:
        return len(self.response) + len(self.inputs) + sum(map(len, self.outputs.values()))


class Store:
    """Each tenant has `max_bytes` of its own, and loses its least recently used responses first."""

    def __init__(self, service: Service, max_bytes: int) -> None:
        self._service, self._max_bytes = service, max_bytes
        self._entries: dict[int, OrderedDict[str, _Entry]] = defaultdict(OrderedDict)
        self._sizes: dict[int, int] = defaultdict(int)
        self._lock = threading.Lock()

    async def respond(self, body: bytes, send: Send, tenant: int) -> None:
        is_large = len(body) > LARGE_BODY
        body, inputs = (
            await asyncio.to_thread(self._expand, body, tenant) if is_large else self._expand(body, tenant)
        )

        async def keep_and_send(message: Message) -> None:
            # It is kept before the client can learn that it is complete.
            if (outcome := message.get("outcome")) and outcome.record:
                self._keep(tenant, outcome.record, inputs)
            await send(message)

        await self._service.respond(PATH, body, keep_and_send, tenant)

    def get(self, tenant: int, response_id: str) -> bytes:
        return self._find(tenant, response_id, "id").response

    def delete(self, tenant: int, response_id: str) -> None:
        self._find(tenant, response_id, "id")
        with self._lock:
            self._sizes[tenant] -= self._entries[tenant].pop(response_id).size

    def _expand(self, body: bytes, tenant: int) -> tuple[bytes, bytes]:
        """The body with all that it refers to in its input, and the items of that input."""
        values = parse_object(body, "the body")
        given = values.pop("input", None)
        items, previous = as_items([] if given is None else given), values.get("previous_response_id")
        refers = previous is not None or any(map(_is_reference, items))
        if not refers and values.get("store") is False:
            return body, b""
        parts = []
        if previous is not None:
            entry = self._find(tenant, str(previous), "previous_response_id")
            parts = [entry.inputs, *entry.outputs.values()]
        room = self._service.offer.max_request_bytes - sum(map(len, parts))
        for item in paced(items):
            if _is_reference(item):
                parts.append(self._item(tenant, str(item.get("id"))))
                room -= len(parts[-1])
            else:
                parts.append(_encoded(item))
        if room < 0:
            raise ApiError(413, "the earlier items are larger than the server's max_request_bytes", "input")
        inputs = _joined(parts)
        if refers:
            body = b'{"input":[%b]%b%b' % (inputs, b"," if values else b"", _encoded(values)[1:])
        return body, inputs

    def _keep(self, tenant: int, response: Json, inputs: bytes) -> None:
        entry = _Entry(
            _encoded(response), inputs, {item["id"]: _encoded(item) for item in response["output"]}
        )
        if entry.size > self._max_bytes:
            return
        with self._lock:
            self._entries[tenant][response["id"]] = entry
            self._sizes[tenant] += entry.size
            while self._sizes[tenant] > self._max_bytes:
                self._sizes[tenant] -= self._entries[tenant].popitem(last=False)[1].size

    def _find(self, tenant: int, response_id: str, param: str) -> _Entry:
        with self._lock:
            if entry := self._entries[tenant].get(response_id):
                self._entries[tenant].move_to_end(response_id)
                return entry
        raise ApiError(
            404,
            f"no response {response_id!r:.80} is stored; the oldest are dropped at max_stored_response_bytes",
            param,
            "previous_response_not_found" if param == "previous_response_id" else None,
        )

    def _item(self, tenant: int, item_id: str) -> bytes:
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        if item := self._find(tenant, response_id, "input").outputs.get(item_id):
            return item
        raise ApiError(404, f"no item {item_id!r:.80} is stored", "input")


def _is_reference(item: Any) -> bool:
    """Its type may be left out."""
    return isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"})


def _encoded(value: Any) -> bytes:
    return b"".join(Writer().pieces(value))


def _joined(parts: Iterable[bytes]) -> bytes:
    return b",".join(filter(None, parts))
